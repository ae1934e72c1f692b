"""The prompt's input: key bindings, completion, history and @file mentions."""
