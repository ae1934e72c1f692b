"""Text embeddings, from a model on this machine or on a server."""

from tierline.foundation.search.embeddings.embedder import Embedder

__all__ = ["Embedder"]
