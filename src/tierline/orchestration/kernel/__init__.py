"""The kernel: the agent loop, the gateway for tool calls, and the supervisor that pauses and ends a run."""
