"""The prompt's input: completion, history and @file mentions."""
