"""The store that machines share, and the knowledge index on pgvector. Only `address` is imported without the extra."""
