"""Long-term memory: notes that an agent keeps from one session to the next, separately for each user."""

from tierline.capabilities.memory.toolset import Memory

__all__ = ["Memory"]
