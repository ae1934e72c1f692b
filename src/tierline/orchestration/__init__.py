"""Tier 2: agents and sessions, the kernel that runs them, and the workflows and views that stand on it."""
