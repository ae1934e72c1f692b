"""Real servers on this machine, for trying a fleet and for tests."""
