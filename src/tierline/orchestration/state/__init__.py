"""The state of a session, which is a fold of its journal."""
