"""The terminal's window and dialogs, and the redirection of other output into them."""
