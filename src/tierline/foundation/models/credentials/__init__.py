"""What authenticates a request: a key, a function that returns one, or a cloud's default credentials."""
