"""Makes one `Reply` of what servers really send. Encoding is repaired, and truncation never."""
