"""Tries stored sessions on today's code and policy, without running or storing anything."""
