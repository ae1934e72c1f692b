"""Readers for the agent and MCP files of other programs, such as Claude Code, VS Code and Cursor."""
