"""Diagnostics for `tierline doctor`: what a model and its server can do, and how to fix the rest."""
