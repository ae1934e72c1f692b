"""Evidence. All of it is read from the journals, a session at a time, and none of it runs anything."""
