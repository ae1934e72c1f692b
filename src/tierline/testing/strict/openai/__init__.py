"""The strict server's mocks of OpenAI's Chat Completions and Responses APIs, and of compatible services."""
