"""Code execution: Python that a model writes, in which tools are functions and nothing else can be reached."""

from tierline.capabilities.code.toolset import Code

__all__ = ["Code"]
