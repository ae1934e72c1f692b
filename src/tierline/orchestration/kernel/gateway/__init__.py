"""The gateway, through which every tool call passes. Read `pipeline` first."""
