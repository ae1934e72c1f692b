"""Sources of credentials: a user's key function, and the default credentials of AWS, Azure and Google."""
