"""Limits on what a client's requests may cost a server, shared by the channels."""
