"""Image decoding for the strict server, since a provider must decode an image before a model can see it."""

import io
import sys

_MAX_DECODED_SIDE = 8000  # Pixels on a side. Of a larger image, only the header is read.


def longest_side(data: bytes) -> int | None:
    """In pixels, or None if the image does not decode."""
    from PIL import Image  # Most tests send no image.

    try:
        with Image.open(io.BytesIO(data)) as image:
            if max(image.size) <= _MAX_DECODED_SIDE:
                image.load()
            return max(image.size)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        return sys.maxsize
    except (OSError, SyntaxError, ValueError):
        return None
