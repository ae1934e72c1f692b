"""Authentication for the HTTP service: the access file, its tokens, and OIDC."""
