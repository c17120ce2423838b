"""Takes the images out of a request, as the bytes of files."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from typing import Any

from lanner._errors import InvalidRequest

_MAX_BYTES = 64 << 20  # the library's limit, which it reports
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_ORIENTATION = 0x112
# Where Transformers and vLLM put an image in a part.
_KEYS = ("image", "path", "url", "image_pil")


def _is_address(value: object) -> bool:
    return isinstance(value, str) and value[:8].lower().startswith(("data:", "http:", "https:"))


def _from_pillow(image: Any) -> bytes:
    exif = type(image.getexif())()
    exif[_ORIENTATION] = image.getexif().get(_ORIENTATION, 1)
    if image.mode not in _PNG_MODES:
        image = image.convert("RGBA" if "a" in image.mode.lower() else "RGB")
    file = io.BytesIO()
    # Compressing costs far more than copying, so only an image that needs it gets it.
    level = 0 if image.width * image.height * 5 < _MAX_BYTES else 1
    image.save(file, "PNG", compress_level=level, exif=exif, icc_profile=None)
    return file.getvalue()


def _file_bytes(image: Any) -> bytes:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if hasattr(image, "getexif"):
        return _from_pillow(image)
    if not isinstance(image, str | os.PathLike):
        kind = type(image).__name__
        raise InvalidRequest(f"an image must be a path, a file's bytes or a PIL image, not {kind}")
    try:
        with open(image, "rb") as file:
            return file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"cannot read the image: {error}") from None


def _take_from_part(part: Any, files: list[bytes]) -> Any:
    if not isinstance(part, Mapping) or part.get("type") not in ("image", "image_pil"):
        return part
    image = next((part[key] for key in _KEYS if part.get(key) is not None), None)
    if image is None or _is_address(image):
        return part
    files.append(_file_bytes(image))
    return {"type": "image", "detail": part.get("detail")}


def _with_images(messages: list[Any], images: list[Any]) -> list[Any]:
    """Puts them before the text of the user's last message."""
    for index, message in reversed(list(enumerate(messages))):
        if isinstance(message, Mapping) and message.get("role") == "user":
            content = message.get("content") or []
            parts = list(content) if isinstance(content, list | tuple) else [content]
            parts[:0] = [{"type": "image", "image": image} for image in images]
            return [*messages[:index], {**message, "content": parts}, *messages[index + 1 :]]
    raise InvalidRequest("images needs a message from the user")


def take_images(request: Mapping[str, Any]) -> tuple[dict[str, Any], list[bytes]]:
    """The request with a bare part in the place of each image, and their files in order."""
    request = dict(request)
    given = request.pop("images", None)
    images = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if not isinstance(request.get("messages"), list | tuple):
        return request, [_file_bytes(image) for image in images]
    messages = list(request["messages"])
    request["messages"] = messages = _with_images(messages, images) if images else messages
    files: list[bytes] = []
    for index, message in enumerate(messages):
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
            parts = [_take_from_part(part, files) for part in message["content"]]
            messages[index] = {**message, "content": parts}
    return request, files
