"""Text utilities: escaping, secret redaction, JSON size counting and choice lists."""
