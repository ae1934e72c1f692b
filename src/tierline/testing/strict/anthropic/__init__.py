"""The strict server's mock of Anthropic: the Messages API and the rules of Claude models."""
