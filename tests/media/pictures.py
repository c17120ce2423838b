"""Image files of every kind that lanner reads, and what a viewer shows of each."""

import io
import struct
import zlib

import numpy as np
from PIL import Image, ImageOps

ORIENTATION = 0x112


def picture(width=83, height=70, mode="RGB", seed=0):
    """Slopes under noise, with areas of pure black and white, where a filter overshoots."""
    random = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width]
    slopes = np.stack([x * 3, y * 5, x + y, x * 7 + y], axis=-1) % 256
    pixels = (slopes * 1.4 - 50 + random.normal(0, 30, slopes.shape)).clip(0, 255).astype(np.uint8)
    if mode == "CMYK":
        return Image.frombytes(mode, (width, height), pixels.tobytes())
    return Image.fromarray(pixels).convert("RGBA" if "A" in mode else "RGB").convert(mode)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def exif(orientation, endian=">"):
    data = Image.Exif()
    data.endian = endian
    data[0x10F], data[ORIENTATION] = "a camera's maker", orientation
    return data.tobytes()


def raw_png(width, height, depth, colour_type, rows, interlaced=False):
    """For what Pillow reads but does not write."""
    header = struct.pack(">2I5B", width, height, depth, colour_type, 0, 0, interlaced)
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + data, b"IEND")
    )


def interlaced_png(image):
    pixels = np.asarray(image)
    passes = (0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)
    rows = [row for y, x, dy, dx in (*passes, (1, 0, 2, 1)) for row in pixels[y::dy, x::dx]]
    return raw_png(*image.size, 8, 6 if image.mode == "RGBA" else 2, rows, interlaced=True)


def deep_png(image):
    rows = (np.asarray(image).astype(np.uint16) * 256 + 77).astype(">u2")
    return raw_png(*image.size, 16, {"L": 0, "RGB": 2, "RGBA": 6}[image.mode], rows)


def ordinary_files(width=83, height=70):
    modes = "RGB", "RGBA", "L", "LA", "P", "1", "CMYK"
    of = {mode: picture(width, height, mode) for mode in modes}
    rgb, frames = of["RGB"], {"save_all": True, "append_images": [picture(width, height, seed=1)]}
    return {
        **{f"jpeg {mode}": saved(of[mode], "JPEG") for mode in ("RGB", "L", "CMYK")},
        "jpeg progressive": saved(rgb, "JPEG", progressive=True),
        "jpeg 4:4:4": saved(rgb, "JPEG", subsampling=0, quality=98),
        "jpeg without YCbCr": saved(rgb, "JPEG", keep_rgb=True),
        "jpeg with restarts": saved(rgb, "JPEG", restart_marker_rows=1),
        "jpeg with a second picture": saved(rgb, "MPO", **frames),
        **{f"jpeg turned {n}": saved(rgb, "JPEG", exif=exif(n, "<>"[n % 2])) for n in range(10)},
        **{f"png {mode}": saved(of[mode]) for mode in modes[:-1]},
        "png of 2 bits": saved(rgb.quantize(4), bits=2),
        "png palette with alpha": saved(of["P"], transparency=bytes(range(200))),
        "png with a clear colour": saved(rgb, transparency=rgb.getpixel((0, 0))),
        **{f"png 16 bits {mode}": deep_png(of[mode]) for mode in ("RGB", "RGBA")},
        **{f"png interlaced {mode}": interlaced_png(of[mode]) for mode in ("RGB", "RGBA")},
        "png turned": saved(rgb, exif=exif(6)),
        "png animated": saved(rgb, **frames),
        **{f"webp {mode}": saved(of[mode], "WEBP") for mode in ("RGB", "RGBA")},
        "webp lossless": saved(of["RGBA"], "WEBP", lossless=True),
        "webp turned": saved(rgb, "WEBP", exif=exif(8)),
        "webp animated": saved(rgb, "WEBP", **frames),
    }


def as_viewed(data):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
