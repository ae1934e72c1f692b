"""Confinement for commands, by the operating system: bubblewrap on Linux, and Seatbelt on macOS."""
