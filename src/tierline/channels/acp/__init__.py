"""The coding agent for editors, over the Agent Client Protocol. The SDK is imported only once it is served."""
