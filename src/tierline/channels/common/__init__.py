"""Formatting, console output and question prompts that several channels share. Nothing here imports a channel."""
