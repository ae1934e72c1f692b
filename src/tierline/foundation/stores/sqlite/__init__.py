"""The SQLite store, which is the default, and the SQLite knowledge index."""
