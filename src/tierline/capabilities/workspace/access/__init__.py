"""Access control for a workspace: which paths its tools and commands may read or change."""
