"""Credentials for model requests: an API key, a function that returns one, or a cloud's default credentials."""
