"""Operating system sandboxes for commands: bubblewrap on Linux, and Seatbelt on macOS."""
