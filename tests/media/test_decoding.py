"""Decoding and resizing give the same bytes as Pillow."""

import subprocess

import numpy as np
import pytest
from media.pictures import as_viewed, deep_png, ordinary_files, picture, raw_png, saved
from PIL import Image

FILES = ordinary_files()


@pytest.fixture
def drive(bin_dir, tmp_path):
    def drive(data, *resize):
        (tmp_path / "image").write_bytes(data)
        command = [bin_dir / "image_driver", tmp_path / "image", *map(str, resize)]
        return subprocess.run(command, capture_output=True)

    return drive


def pixels(done):
    assert (done.returncode, done.stderr) == (0, b"")
    head, data = done.stdout.split(b"\n", 1)
    width, height = map(int, head.split()[:2])
    return np.frombuffer(data, np.uint8).reshape(height, width, 3)


def refusal(done):
    assert done.returncode == 1
    return done.stderr.decode()


@pytest.mark.parametrize("name", FILES)
def test_ordinary_file(drive, name):
    np.testing.assert_array_equal(pixels(drive(FILES[name])), as_viewed(FILES[name]))


def test_16_bit_grey_is_scaled_where_pillow_clips_it(drive):
    grey = picture(mode="L")
    np.testing.assert_array_equal(pixels(drive(deep_png(grey))), grey.convert("RGB"))


def test_bytes_that_hold_no_pixels_may_be_missing_or_added(drive):
    jpeg, png = FILES["jpeg RGB"], FILES["png RGB"]
    for whole, changed in (jpeg, jpeg[:-2]), (jpeg, jpeg + b"a video"), (png, png[:-12]):
        np.testing.assert_array_equal(pixels(drive(changed)), as_viewed(whole))


@pytest.mark.parametrize("resampling", [Image.BILINEAR, Image.BICUBIC, Image.LANCZOS])
def test_resizing(drive, resampling):
    random = np.random.default_rng(resampling)
    cases = [(1, 1, 5, 7), (90, 70, 1, 1), (64, 50, 64, 20), (64, 50, 200, 50), (30, 20, 30, 20)]
    cases += [(3, 900, 40, 64), (900, 3, 64, 40), (512, 384, 1024, 768), (640, 480, 160, 120)]
    for width, height, *size in cases + random.integers(1, 300, (25, 4)).tolist():
        image = picture(width, height)
        resized = pixels(drive(saved(image, compress_level=0), *size, int(resampling)))
        np.testing.assert_array_equal(resized, image.resize(size, resampling))


def test_digest_follows_the_pixels_and_their_shape(drive):
    image, touched = picture(), picture()
    touched.putpixel((82, 69), (1, 2, 3))
    reshaped = Image.frombytes("RGB", image.size[::-1], image.tobytes())
    files = saved(image), saved(image, "WEBP", lossless=True), saved(touched), saved(reshaped)
    png, webp, *others = (drive(data).stdout.split()[2] for data in files)
    assert png == webp and png not in others


@pytest.mark.parametrize("kind", ["GIF", "BMP", "TIFF", "AVIF", "PDF", "ICO"])
def test_other_types_are_named(drive, kind):
    assert f"{kind} file; convert it to JPEG, PNG or WebP" in refusal(drive(saved(picture(), kind)))


def test_what_is_no_image(drive):
    assert refusal(drive(b"")) == "the image is empty\n"
    assert refusal(drive(b"hello")) == "the image is not a JPEG, PNG or WebP image\n"


@pytest.mark.parametrize(
    "name", ["jpeg RGB", "jpeg progressive", "jpeg with restarts", "png RGB", "webp RGBA"]
)
def test_a_cut_file_is_refused(drive, name):
    data = FILES[name]
    for length in 14, 100, len(data) // 2, len(data) - 40:
        assert "cut short" in refusal(drive(data[:length])), length


def test_limits_are_checked_from_the_header(drive):
    for width, height in (8193, 8192), (65501, 1), (2**31 - 1, 2**31 - 1):
        assert f"is {width}x{height} pixels" in refusal(drive(raw_png(width, height, 8, 2, [])))
    jpeg = bytearray(FILES["jpeg RGB"])
    frame = jpeg.index(b"\xff\xc0")
    jpeg[frame + 5 : frame + 9] = (60000).to_bytes(2, "big") * 2
    assert "is 60000x60000 pixels" in refusal(drive(jpeg))
    assert "at most 64 MiB" in refusal(drive(FILES["png RGB"] + bytes(64 << 20)))


def test_endless_scans_are_refused(drive):
    data = FILES["jpeg progressive"]
    start = data.index(b"\xff\xda")
    scan = data[start : data.index(b"\xff\xc4", start)]
    assert "too many scans" in refusal(drive(data[:start] + scan * 200 + data[start:]))
