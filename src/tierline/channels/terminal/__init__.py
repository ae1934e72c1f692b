"""The terminal UI that bare `tierline` starts. It is a client of `CodingSession`, and knows only the events."""
