"""File search in a workspace: `glob` and `grep`."""
