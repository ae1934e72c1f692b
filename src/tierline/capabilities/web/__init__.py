"""Web fetch and search. No private address is reached unless the programmer allowed it."""

from tierline.capabilities.web.toolset import Web

__all__ = ["Web"]
