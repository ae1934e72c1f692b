"""The slash commands, such as /model and /rewind, which the terminal, the line chat and editors share."""
