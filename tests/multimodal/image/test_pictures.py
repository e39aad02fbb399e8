import io
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageOps
import pillow_heif
import pytest

from tests.multimodal.samples import distance, photo, saved, seen
from treadle_multimodal import MediaPolicy, load
from treadle_multimodal.image import picture
from treadle_types.errors import MediaError
from treadle_types.media import Media

FORMATS = ["PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "JPEG2000", "PPM"]


@pytest.mark.parametrize("format", FORMATS)
def test_formats(format):
    assert distance(seen(saved(photo(), format)), photo()) < 7


@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_file_is_an_error_and_not_half_a_picture(format):
    data = saved(photo(256, 256), format)
    with pytest.raises(MediaError, match=f"damaged or truncated {format}"):
        seen(data[: len(data) * 2 // 3])


@pytest.mark.parametrize(("orientation", "degrees"), [(1, 0), (3, 180), (6, 90), (8, 270)])
def test_heic(orientation, degrees):
    file, exif = io.BytesIO(), PIL.Image.Exif()
    exif[0x0112] = orientation
    pillow_heif.from_pillow(photo().rotate(degrees, expand=True)).save(file, quality=95, exif=exif.tobytes())
    assert distance(seen(file), photo()) < 7


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(format, orientation):
    stored = photo()
    exif = stored.getexif()
    exif[0x0112] = orientation
    upright, data = PIL.ImageOps.exif_transpose(stored), saved(photo(), format, exif=exif.tobytes())
    assert distance(seen(data), upright) < 7
    assert distance(seen(PIL.Image.open(io.BytesIO(data))), upright) < 7


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_bad_metadata_does_not_spoil_a_picture(format):
    assert distance(seen(saved(photo(), format, exif=b"Exif\0\0not a directory")), photo()) < 7


def test_transparency_lies_on_white():
    palette = PIL.Image.new("P", (8, 8), 0)
    palette.putpalette([0, 0, 0])
    clear = [
        saved(PIL.Image.new("RGBA", (8, 8))),
        saved(PIL.Image.new("LA", (8, 8))),
        saved(palette, transparency=0),
        saved(palette, "GIF", transparency=0),
        saved(PIL.Image.new("RGB", (8, 8)), transparency=(0, 0, 0)),
        saved(PIL.Image.new("L", (8, 8)), transparency=0),
        saved(PIL.Image.new("I;16", (8, 8)), transparency=0),
        PIL.Image.new("RGBa", (8, 8)),
        np.zeros((8, 8, 4), np.uint8),
    ]
    assert [seen(source).min() for source in clear] == [255] * len(clear)
    assert seen(saved(PIL.Image.new("RGBA", (8, 8), (255, 0, 0, 128))))[0, 0].tolist() == [255, 127, 127]


def test_deep_gray_is_scaled_and_not_clipped():
    gray = photo().convert("L")
    deep = np.asarray(gray).astype(np.uint16) * 257
    files = [saved(PIL.Image.fromarray(deep), format) for format in ("PNG", "TIFF", "PPM")]
    files += [saved(PIL.Image.fromarray(array), "TIFF") for array in (deep.astype(">u2"), np.float32(deep / 65535))]
    assert [distance(seen(file), gray) for file in files] == [0] * len(files)


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG"), ("LAB", "TIFF")])
def test_other_colour_models(mode, format):
    assert distance(seen(saved(photo().convert(mode, palette=PIL.Image.Palette.ADAPTIVE), format)), photo()) < 7


def test_a_fax():
    page = photo().convert("1")
    assert distance(seen(saved(page, "TIFF", compression="group4")), page) == 0
    standard = seen(saved(page, "TIFF", compression="group4", dpi=(204, 98)))  # its rows are twice as tall
    assert distance(standard[::2], page) == distance(standard[1::2], page) == 0


def test_every_page_of_a_tiff():
    pages = [photo(64, 48, 1), photo(30, 70, 2).convert("L"), photo(20, 20, 3)]
    data = saved(pages[0], "TIFF", save_all=True, append_images=pages[1:])
    read = load(Media(data))
    assert [distance(np.asarray(got.decode()), page) for got, page in zip(read, pages, strict=True)] == [0, 0, 0]
    assert len(load(Media(data), MediaPolicy(max_pages=3))) == 3
    with pytest.raises(MediaError, match="limit of 2 pages"):
        load(Media(data), MediaPolicy(max_pages=2))
    with pytest.raises(MediaError, match="several frames"):
        load(Media(PIL.Image.open(io.BytesIO(data))))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_tiff_cut_after_its_first_page_is_an_error(compression):
    data = saved(photo(), "TIFF", save_all=True, append_images=[photo(seed=1)], compression=compression)
    with pytest.raises(MediaError, match="truncated"):
        [page.decode() for page in load(Media(data[: len(data) * 3 // 4]))]


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_large_picture_is_decoded_at_a_reduced_scale(format):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    (large,) = load(Media(saved(photo(2400, 1800), format, exif=exif)))
    assert large.decode(at_least=(1000, 1400)).size == (1800, 2400)
    small = large.decode(at_least=(225, 300))
    assert small.size == ((225, 300) if format == "JPEG" else (450, 600))
    assert distance(np.asarray(small), photo(*small.size[::-1]).rotate(-90, expand=True)) < 3


def test_a_phone_photo_with_a_preview_is_one_picture():
    assert distance(seen(saved(photo(), "MPO", save_all=True, append_images=[photo(16, 12, 1)])), photo()) < 7


def png_header(width, height):
    data = bytearray(saved(photo()))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.filterwarnings("error")
def test_the_pixel_limit_is_read_from_the_header():
    assert load(Media(png_header(16000, 16000)))[0].width == 16000
    for side in (16001, 100_000):
        with pytest.raises(MediaError, match=f"{side}x{side}, over the limit of 256 megapixels"):
            load(Media(png_header(side, side)))


def test_a_repeat_is_not_opened_again(monkeypatch):
    data = saved(photo(seed=9))
    first = load(Media(data))
    monkeypatch.setattr(picture, "open_image", None)
    assert load(Media(bytearray(data)))[0].content.digest == first[0].content.digest


def test_a_picture_whose_bytes_are_all_printable_is_not_text():
    (page,) = load(Media(b"P6\n4 2\n255\n" + bytes([120, 60, 90]) * 8))
    assert page.decode().getpixel((3, 1)) == (120, 60, 90)
