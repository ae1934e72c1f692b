"""Scales and converts an image to fit a provider's limits. An image that already fits is left byte for byte."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from PIL import ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from tierline.core.messages import Attachment
from tierline.foundation.models.adaptation.profiles import AttachmentLimits

MAX_PIXELS = 170_000_000  # A larger image is not decoded: that would take too much memory.
# Image.open would try every decoder that Pillow has, and warn of any image of over 89 million pixels.
_DECODERS: dict[str, Callable[[io.BytesIO], Image.Image]] = {
    "image/png": PngImagePlugin.PngImageFile,
    "image/jpeg": JpegImagePlugin.JpegImageFile,
    "image/gif": GifImagePlugin.GifImageFile,
    "image/webp": WebPImagePlugin.WebPImageFile,
}
# What turns an image upright, by its EXIF orientation. ImageOps.exif_transpose fails on any other tag that is damaged.
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def fit_image(file: Attachment, limits: AttachmentLimits) -> Attachment:
    """An image that cannot be read is returned as it is, for the provider to judge."""
    try:
        with _open_image(file) as image:
            accepted = file.media_type in limits.image_types and len(file.data) <= limits.image_bytes
            if accepted and max(image.size) <= limits.image_side and not _is_animated(image):
                return file
            return _reencode_image(image, file, limits)
    except Exception:  # Pillow's decoders raise errors of every kind on a damaged file.
        return file


def is_readable(file: Attachment) -> bool:
    try:
        with _open_image(file) as image:
            image.load()
    except Exception:
        return False
    return True


@contextmanager
def _open_image(file: Attachment) -> Iterator[Image.Image]:
    with _DECODERS[file.media_type](io.BytesIO(file.data)) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError("The image is too large to decode.")
        yield image


def _is_animated(image: Image.Image) -> bool:
    """OpenAI refuses an animated GIF, and the others read only its first frame."""
    return image.format == "GIF" and getattr(image, "is_animated", False)


def _reencode_image(source: Image.Image, file: Attachment, limits: AttachmentLimits) -> Attachment:
    side = min(limits.image_side, max(source.size))
    source.draft("RGB", (side, side))  # A JPEG can be decoded at a fraction of its size.
    image = _to_8_bit(source).convert("RGBA" if source.has_transparency_data else "RGB")
    with suppress(Exception):  # It has no orientation, or none that can be read.
        image = image.transpose(_EXIF_TRANSPOSES[source.getexif()[ExifTags.Base.Orientation]])
    # PNG keeps the text in a screenshot sharp, so JPEG is only for photographs and for what is too large otherwise.
    formats = ["JPEG"] if file.media_type == "image/jpeg" else ["PNG", "JPEG"]
    while True:
        image.thumbnail((side, side), Image.Resampling.LANCZOS)
        for format in formats:
            data = io.BytesIO()
            output = image if format == "PNG" else _flatten_on_white(image)
            output.save(data, format, quality=85)
            if data.tell() <= limits.image_bytes:
                return Attachment(data.getvalue(), f"image/{format.lower()}", file.name, file.is_named)
        side = side * 3 // 4


def _to_8_bit(image: Image.Image) -> Image.Image:
    """`convert` would clip 16-bit grey at 255, and so turn nearly all of it white."""
    return image.point(lambda level: level / 256) if image.mode == "I;16" else image


def _flatten_on_white(image: Image.Image) -> Image.Image:
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
