"""Rendering of a session's events for the terminal: Markdown, tool calls and their tree."""
