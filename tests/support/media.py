"""Recordings, images and forms that are made up on the spot."""

import base64
import io
import wave

from PIL import Image

BOUNDARY = "a-boundary"
FORM = {"Content-Type": f"multipart/form-data; boundary={BOUNDARY}"}


def recording(seconds, rate=16_000):
    """A WAV file of a buzz."""
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes((b"\x00\x10" * 20 + b"\x00\xf0" * 20) * int(seconds * rate / 40))
    return file.getvalue()


def form(**fields):
    """A value of `bytes` is sent as a file."""
    body = b""
    for name, value in fields.items():
        is_file = isinstance(value, bytes)
        head = f'Content-Disposition: form-data; name="{name}"' + ('; filename="a.wav"' if is_file else "")
        body += (
            f"--{BOUNDARY}\r\n{head}\r\n\r\n".encode() + (value if is_file else str(value).encode()) + b"\r\n"
        )
    return body + f"--{BOUNDARY}--\r\n".encode()


def image_base64(width, height, kind="png", **options):
    file = io.BytesIO()
    Image.new("RGB", (width, height), "teal").save(file, kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def image_part(width, height, kind="png", **options):
    url = f"data:image/{kind};base64,{image_base64(width, height, kind, **options)}"
    return {"type": "image_url", "image_url": {"url": url}}
