"""Reads a project folder's configuration: tierline.toml, other programs' files, and what the user trusts."""
