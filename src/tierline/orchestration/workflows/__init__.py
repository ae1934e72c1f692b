"""Durable workflows: the `Context` and its keyed steps, their replay on resume, graphs and FlowGram."""
