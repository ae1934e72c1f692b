"""Tier 4: models, stores, search, sandboxes, and the utilities that the tiers above share."""
