"""A mock model server on loopback that rejects the requests that hosted providers reject.

It shares no code with the protocol adapters that it tests.
"""

from tierline.testing.strict.server import StrictProvider

__all__ = ["StrictProvider"]
