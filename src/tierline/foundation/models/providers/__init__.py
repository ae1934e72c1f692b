"""Model providers: the catalogue, each provider's base URL, and the account and credentials used with it."""
