"""`OpenAPI`: the operations of an HTTP service as tools, from its OpenAPI document."""

from tierline.capabilities.openapi.toolset import OpenAPI

__all__ = ["OpenAPI"]
