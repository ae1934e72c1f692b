"""The `OpenAPI` toolset."""


class OpenAPI:
    """The operations of an HTTP service, as tools."""
