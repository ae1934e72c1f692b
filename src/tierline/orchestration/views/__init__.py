"""What channels show of a session. A channel renders these views, and never interprets the journal for itself."""
