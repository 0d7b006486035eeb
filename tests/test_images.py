"""Images as people save them give the pixels that a viewer shows, or an error that names the cause."""

import io
import subprocess
import sys

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin, features

from benchmarks.refusals import png_header
from tests.shapes import encoded, noise
from virreq_sdk import InputError, images
from virreq_sdk.geometry import Box
from virreq_sdk.images import Photo

RGB = noise(24, 10)
GREY = RGB[..., 0]
AS_STORED = {  # what a camera writes for an upright RGB, from the EXIF standard's table
    1: RGB,
    2: RGB[:, ::-1],
    3: RGB[::-1, ::-1],
    4: RGB[::-1],
    5: RGB.transpose(1, 0, 2),
    6: np.rot90(RGB),
    7: RGB[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(RGB, -1),
}


def pixels(source, **options):
    opened = Photo.open(source, **options).pixels
    assert opened.dtype == np.uint8
    assert opened.flags.c_contiguous
    return opened


def tiff(array, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, array, **options)
    return buffer.getvalue()


def blocks(array, side):
    """Enlarged, so that lossy formats keep the colours."""
    return array.repeat(side, axis=0).repeat(side, axis=1)


def turned(orientation, format, side):
    exif = Image.Exif()
    exif[274] = orientation
    image = Image.fromarray(blocks(AS_STORED[orientation], side))
    return encoded(image, format, exif=exif.tobytes(), quality=95)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", AS_STORED)
def test_every_orientation_comes_out_upright(orientation, format):
    exif = Image.Exif()
    exif[274] = orientation
    data = encoded(Image.fromarray(AS_STORED[orientation]), format, exif=exif, lossless=True)
    image = Image.open(io.BytesIO(data))
    for source in (data, image, image):  # twice, since opening must not change the caller's image
        assert np.array_equal(pixels(source), RGB)


@pytest.mark.parametrize("format", ["JPEG", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", AS_STORED)
def test_every_orientation_of_a_phones_formats(orientation, format):
    if f".{format.lower()}" not in Image.registered_extensions():
        pytest.skip(f"this Pillow has no {format}")
    assert np.abs(pixels(turned(orientation, format, 8))[4::8, 4::8] - RGB.astype(int)).mean() < 8


def test_a_turned_grey_tiff_file_is_not_scrambled(tmp_path):
    (tmp_path / "scan.tif").write_bytes(tiff(AS_STORED[6][..., 0], extratags=[(274, "H", 1, 6, True)]))
    assert np.array_equal(pixels(tmp_path / "scan.tif")[..., 0], GREY)


@pytest.fixture
def small_drafts(monkeypatch):
    """An image of 640 rows then counts as large, and its draft has a quarter of them."""
    monkeypatch.setattr(images, "DRAFT_SIDE", 160)


@pytest.mark.parametrize("orientation", AS_STORED)
def test_a_large_jpeg_is_decoded_in_full_only_on_demand(orientation, small_drafts, monkeypatch):
    data, decoded, decode = turned(orientation, "JPEG", 64), [], images._decode
    whole = Photo.open(Image.open(io.BytesIO(data)))
    monkeypatch.setattr(images, "_decode", lambda image: decoded.append(min(image.size)) or decode(image))
    photo, views = Photo.open(data), [((165, 165), None), ((60, 50), Box(300, 100, 900, 500))]
    first = [photo.resized(*view) for view in views]
    assert photo.box == whole.box == (0, 0, 1536, 640) and decoded == [160]
    for view, seen in zip(views, first, strict=True):
        assert np.abs(seen - whole.resized(*view).astype(int)).mean() < 3

    detail = (60, 50), Box(300, 100, 400, 200)
    assert np.array_equal(photo.resized(*detail), whole.resized(*detail))
    assert photo.pixels_sha256 == whole.pixels_sha256 and decoded == [160, 640]
    assert all(np.array_equal(photo.resized(*view), seen) for view, seen in zip(views, first, strict=True))


def test_a_large_jpeg_is_checked_and_copied_when_it_is_opened(small_drafts, tmp_path):
    path, data = tmp_path / "photo.jpg", turned(1, "JPEG", 64)
    path.write_bytes(data)
    photo = Photo.open(path)
    path.write_bytes(data[:-2000])
    assert np.array_equal(photo.pixels, Image.open(io.BytesIO(data)))
    with pytest.raises(InputError, match=r"photo\.jpg is truncated"):
        Photo.open(path)


def test_an_image_of_many_strips_is_whole():
    tall = noise(601, 1000)
    assert np.array_equal(pixels(encoded(Image.fromarray(tall), "BMP")), tall)


def test_the_large_metadata_of_a_png_does_not_matter():
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    assert np.array_equal(pixels(encoded(Image.fromarray(RGB), "PNG", pnginfo=notes)), RGB)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_tiff_in_which_zero_is_white(dtype):
    values = GREY.astype(dtype) * dtype(np.iinfo(dtype).max // 255)
    assert np.array_equal(pixels(tiff(~values, photometric="miniswhite"))[..., 0], GREY)


def test_a_16_bit_tiff_in_planes_is_right_or_refused():
    planes, layout = RGB.transpose(2, 0, 1) * np.uint16(257), {"planarconfig": "separate", "photometric": "rgb"}
    assert np.array_equal(pixels(tiff(planes, compression="zlib", **layout)), RGB)
    with pytest.raises(InputError, match="save it interleaved"):
        Photo.open(tiff(planes, **layout))


def test_damaged_exif_is_passed_over():
    assert np.array_equal(pixels(encoded(Image.fromarray(RGB), "PNG", exif=b"Exif\0\0not a table")), RGB)


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        *[("1", "PNG"), ("L", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("P", "GIF"), ("RGBA", "PNG"), ("RGBA", "WEBP")],
        *[("CMYK", "TIFF"), ("RGB", "BMP"), ("RGB", "PPM"), ("RGB", "TGA"), ("RGB", "JPEG2000")],
    ],
)
def test_each_mode_matches_its_rgb_form(mode, format):
    image = Image.fromarray(RGB).convert(mode)
    assert np.array_equal(pixels(encoded(image, format, lossless=True)), image.convert("RGB"))


@pytest.mark.parametrize(("mode", "format"), [("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGB", "AVIF")])
def test_lossy_formats_keep_their_colours(mode, format):
    if format == "AVIF" and not features.check("avif"):
        pytest.skip("this Pillow has no AVIF")
    image = Image.new("RGB", (32, 16), (200, 40, 90)).convert(mode)
    assert np.allclose(pixels(encoded(image, format, quality=95)), (200, 40, 90), atol=4)


def test_heic_opens_where_its_library_is_installed():
    pytest.importorskip("pillow_heif")
    assert np.allclose(pixels(encoded(Image.new("RGB", (64, 32), (200, 40, 90)), "HEIF")), (200, 40, 90), atol=6)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm"])
@pytest.mark.parametrize("clean", [RGB, GREY], ids=["colour", "grey"])
def test_sixteen_bits_match_eight(clean, suffix):
    deep = clean.astype(np.uint16) * 257
    data = cv2.imencode(suffix, deep[..., ::-1] if deep.ndim == 3 else deep)[1].tobytes()
    for source in (data, deep, deep.astype(">u2")):
        assert np.array_equal(pixels(source), Image.fromarray(clean).convert("RGB"))


@pytest.mark.parametrize("values", [GREY / np.float32(255), GREY.astype(np.float32), GREY.astype(np.int32)])
def test_32_bit_files_are_scaled(values):
    assert np.array_equal(pixels(encoded(Image.fromarray(values), "TIFF")), np.dstack([GREY] * 3))


def test_what_is_transparent_is_white():
    layer = np.dstack([RGB, np.where(GREY > 128, 255, 0).astype(np.uint8)])
    for source in (layer, encoded(Image.fromarray(layer), "PNG")):
        assert np.array_equal(pixels(source), np.where(layer[..., 3:], RGB, 255))


def test_arrays_of_any_layout_are_copied():
    for array in (RGB.copy(), np.asfortranarray(RGB), RGB[..., ::-1].copy()[..., ::-1]):
        opened = pixels(array)
        array[:] = 0
        assert np.array_equal(opened, RGB)
    assert np.array_equal(pixels(RGB[..., ::-1], channels="bgr"), RGB)


def test_the_name_does_not_matter(tmp_path):
    path = tmp_path / "Café 写真.JPG"
    path.write_bytes(encoded(Image.fromarray(RGB), "PNG"))
    assert np.array_equal(pixels(path), RGB)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"<html>Not found</html>", "is not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n%%EndComments\n", "is not an image"),
        (encoded(Image.fromarray(noise(99, 99)), "JPEG")[:3000], "truncated"),
        (encoded(Image.fromarray(noise(99, 99)), "PNG")[:3000], "truncated"),
        (encoded(Image.fromarray(GREY - np.float32(999)), "TIFF"), "outside 0 to 65535"),
        (png_header(20_000, 12_501), "at most 250 megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "file",
)
def test_bad_files_are_named_with_the_cause(tmp_path, data, cause):
    path = tmp_path / "photo.jpg"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(InputError, match=rf"photo\.jpg.*{cause}"):
        Photo.open(path)


def test_200_megapixels_pass_the_size_check_without_a_warning():
    program = "import sys; from virreq_sdk.images import Photo; Photo.open(sys.stdin.buffer.read())"
    ran = subprocess.run([sys.executable, "-c", program], input=png_header(16_320, 12_240), capture_output=True)
    assert b"truncated" in ran.stderr.splitlines()[-1]
    assert b"Warning" not in ran.stderr


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (RGB.transpose(2, 0, 1), r"not \(3, 10, 24\)"),
        (RGB[None], "shape"),
        (RGB[:0], "shape"),
        (RGB / 255, "not float64"),
        (RGB.astype(np.int64), "not int64"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000, 3)), "250 megapixels"),
        (Image.new("RGB", (0, 4)), "no pixels"),
        (None, "not NoneType"),
        (".", "is a folder"),
    ],
)
def test_bad_sources_are_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        Photo.open(source)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF"]), st.integers(30, 900), st.binary(max_size=4))
def test_a_damaged_file_opens_or_is_refused(format, place, patch):
    data = encoded(Image.fromarray(RGB), format)
    try:
        assert pixels(data[:place] + patch + data[place + 2 :]).shape[2] == 3
    except InputError as error:
        assert "the image data" in str(error)


@pytest.mark.parametrize("size", [(20, 12), (7, 300), (500, 9), (480, 320)])
def test_resizing_neither_shifts_nor_aliases(size):
    rows, columns = np.mgrid[:160, :240]
    image = np.dstack([columns, rows, (rows + columns) % 2 * 200]).astype(np.uint8)
    resized = Photo.open(image).resized(size, Box(40, 0, 240, 160))
    assert np.allclose(resized[0, :, 0], 39.5 + (np.arange(size[0]) + 0.5) * 200 / size[0], atol=1.5)
    assert np.allclose(resized[:, 0, 1], -0.5 + (np.arange(size[1]) + 0.5) * 160 / size[1], atol=1.5)
    assert size == (480, 320) or np.allclose(resized[..., 2], 100, atol=12)
