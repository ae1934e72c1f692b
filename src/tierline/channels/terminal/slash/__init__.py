"""The slash commands of the chat, such as /model and /rewind."""
