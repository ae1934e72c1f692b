"""Channels (tier 1): the interfaces to an agent. Each sends commands to a session and shows its events."""
