"""Output that only the command line has: a run's progress, the session tree, CSV and output files."""
