"""Model profiles, and the code that adapts a request's settings, files and length to what a model accepts."""
