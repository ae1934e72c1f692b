"""Rendering of a session for the terminal: Markdown, tool calls and their tree."""
