"""Administration of stores: `Admin`, and erasing, importing, pruning and copying sessions."""
