"""A support desk for two shops. README.md shows it at work."""
