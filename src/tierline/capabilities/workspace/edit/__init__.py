"""Changes to files: patches, write plans, and the check that a file has not changed since it was read."""
