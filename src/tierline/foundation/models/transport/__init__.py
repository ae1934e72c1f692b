"""The HTTP transport for model requests, which is the same for every protocol."""
