"""Model providers: the catalogue, each provider's base URL, and the account that is used with it."""
