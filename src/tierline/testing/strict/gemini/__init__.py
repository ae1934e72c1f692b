"""The strict server's mock of Google's Gemini API."""
