"""Administration of stores: erasing, importing, pruning and copying sessions."""
