"""Measures what agent runtimes cost, against a scripted model on loopback. docs/performance.md has the method."""
