"""The Postgres store, which machines share, and the pgvector knowledge index.

Only `url` works without the extra.
"""
