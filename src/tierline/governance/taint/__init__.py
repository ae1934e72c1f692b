"""Taint tracking: which calls need approval after an agent has read untrusted text."""
