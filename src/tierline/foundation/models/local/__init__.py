"""The embedded model. Importing this loads no heavy library: those belong to the worker process."""

from tierline.foundation.models.local.backend import LocalModelBackend

__all__ = ["LocalModelBackend"]
