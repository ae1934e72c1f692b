"""An image and a PDF whose contents a model can be asked about."""

import io

from PIL import Image


def two_colour_image(left: str, right: str, width: int) -> bytes:
    """A wide strip, which costs few tokens once it is scaled down."""
    image = Image.new("RGB", (width, max(64, width // 20)), left)
    image.paste(right, (width // 2, 0, width, image.height))
    image.save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def one_line_pdf(line: str) -> bytes:
    content = f"BT /F1 14 Tf 20 40 Td ({line}) Tj ET"
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 300 100] /Contents 4 0 R /Resources <</Font <</F1 5 0 R>> >> >>",
        f"<< /Length {len(content)} >>\nstream\n{content}\nendstream",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    body = "%PDF-1.4\n"
    index = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, text in enumerate(objects, 1):
        index += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{text}\nendobj\n"
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF\n"
    return (body + index + trailer).encode()
