"""Picture files: the header when a request is made, the pixels only when the model needs them."""

import contextlib
import importlib
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from treadle_multimodal.image.pixels import orientation, to_rgb
from treadle_multimodal.io.file_bytes import Content
from treadle_multimodal.io.isolation import run_decoder
from treadle_multimodal.io.memo import cached_probe
from treadle_multimodal.io.policy import DEFAULT_POLICY, MediaPolicy, one_line
from treadle_types.errors import MediaError

Size = tuple[int, int]  # width, height

# Pillow's name for a format: its signature, and the module that reads it. Pillow's other readers, one of which
# starts Ghostscript, are never given outside input.
FORMATS = {
    "JPEG": (rb"\xff\xd8\xff", "PIL.JpegImagePlugin"),
    "PNG": (rb"\x89PNG", "PIL.PngImagePlugin"),
    "WEBP": (rb"RIFF....WEBP", "PIL.WebPImagePlugin"),
    "TIFF": (rb"II[*+]\0|MM\0[*+]", "PIL.TiffImagePlugin"),
    "GIF": (rb"GIF8[79]a", "PIL.GifImagePlugin"),
    "BMP": (rb"BM", "PIL.BmpImagePlugin"),
    "PPM": (rb"P[4-6]\s", "PIL.PpmImagePlugin"),
    "JPEG2000": (rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", "PIL.Jpeg2KImagePlugin"),
    "AVIF": (rb"....ftyp(avi[fs]|m[is]f1.{4,16}avi[fs])", "PIL.AvifImagePlugin"),
    "HEIF": (rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)", "pi_heif.HeifImagePlugin"),
}
MULTI_PAGE_FORMATS = ("TIFF", "HEIF")
SUBFILE_TYPE, THUMBNAIL_OR_MASK = 254, 0b101  # a TIFF tag and its flags
RESOLUTIONS = 282, 283  # TIFF tags
FAST_DECODE_MIN_PIXELS = 4_000_000  # a smaller picture gains little, so it keeps transformers' exact values
SIZE_TOLERANCE = 0.95  # of the requested size: half a phone's 4,032 pixels is just short of the usual 2,048
STRIP_ROWS = 256


@dataclass(frozen=True)
class Picture:
    """One page of a file. `width` and `height` are those of the upright picture."""

    content: Content = field(repr=False)
    frame: int
    width: int
    height: int
    policy: MediaPolicy = field(default=DEFAULT_POLICY, repr=False)

    def decode(self, at_least: Size | None = None) -> PIL.Image.Image:
        """Decodes to upright RGB. With `at_least`, a large picture may be decoded faster, down to about that size."""
        shrink = 1.0
        if at_least and self.width * self.height > FAST_DECODE_MIN_PIXELS:
            shrink = min(self.width / at_least[0], self.height / at_least[1]) / SIZE_TOLERANCE
        pieces = run_decoder(
            self.policy, self.content.name, _decode_pixels, self.content, self.frame, max(int(shrink), 1)
        )
        image = PIL.Image.new("RGB", next(pieces), None)
        for index, strip in enumerate(pieces):
            image.paste(PIL.Image.fromarray(strip), (0, index * STRIP_ROWS))
        return image


def picture_format(data: bytes) -> str | None:
    """Returns Pillow's name for the format that the bytes start with, or None."""
    return next((name for name, (signature, _) in FORMATS.items() if re.match(signature, data[:64], re.DOTALL)), None)


def read_pictures(content: Content, policy: MediaPolicy) -> list[Picture]:
    """Reads the size of each page of a picture file. Returns an empty list for an animation."""
    return [
        Picture(content, frame, width, height, policy)
        for frame, width, height in cached_probe(_read_sizes, content, policy)
    ]


@contextlib.contextmanager
def open_image(content: Content) -> Iterator[PIL.Image.Image]:
    """Opens a picture with Pillow, and turns any error of its decoder into a `MediaError`."""
    if (kind := picture_format(content.data)) is None:
        raise MediaError(f"{content.name} is not a picture of a known format")
    importlib.import_module(FORMATS[kind][1])
    try:
        # Not PIL.Image.open, which applies Pillow's pixel limit in place of the policy's.
        yield PIL.Image.OPEN[kind][0](io.BytesIO(content.data), "")
    except MediaError:
        raise
    except MemoryError:
        raise MediaError(f"there is not enough memory to decode {content.name}") from None
    except Exception as error:  # decoders raise errors of a dozen unrelated types
        raise MediaError(f"{content.name} is a damaged or truncated {kind} file: {one_line(error)}") from error


def _decode_pixels(content: Content, frame: int, shrink: int) -> Iterator[Size | NDArray[Any]]:
    """Yields the size, and then the rows in strips, since an array of them all would take two more copies."""
    with open_image(content) as image:
        if frame != image.tell():
            image.seek(frame)
        width, height = image.size
        # Pillow has a lower limit of its own, for the whole process. This picture has passed the policy's.
        if width * height > (PIL.Image.MAX_IMAGE_PIXELS or float("inf")):
            PIL.Image.MAX_IMAGE_PIXELS = width * height
        if shrink > 1 and image.format in ("JPEG", "MPO"):
            image.draft(None, (max(width // shrink, 1), max(height // shrink, 1)))
            shrink = shrink * image.width // width
        is_fax, upright = _is_fax(image), to_rgb(image)
        if is_fax:
            upright = upright.resize((upright.width, 2 * upright.height), PIL.Image.Resampling.NEAREST)
        # Averaging is coarser than the resize that follows, so it leaves that a factor of two.
        upright = upright.reduce(shrink // 2) if shrink >= 4 else upright
        yield upright.size
        for top in range(0, upright.height, STRIP_ROWS):
            yield np.asarray(upright.crop((0, top, upright.width, min(top + STRIP_ROWS, upright.height))))


def _read_sizes(content: Content, policy: MediaPolicy) -> Iterator[tuple[int, int, int]]:
    with open_image(content) as image:
        for frame in _seek_pages(image, content.name, policy):
            yield frame, *upright_size(image, content, policy)


def _seek_pages(image: PIL.Image.Image, name: str, policy: MediaPolicy) -> Iterator[int]:
    """Moves `image` to each page in turn."""
    if image.format not in MULTI_PAGE_FORMATS:
        # A phone's JPEG may hold previews and depth maps (MPO); its first frame is the photo.
        if image.format == "MPO" or not getattr(image, "is_animated", False):
            yield 0
        return
    for frame in range(policy.max_pages + 1):
        try:
            image.seek(frame)
        except EOFError:
            return
        if frame == 0 or not getattr(image, "tag_v2", {}).get(SUBFILE_TYPE, 0) & THUMBNAIL_OR_MASK:
            yield frame
    raise MediaError(f"{name} has more than the limit of {policy.max_pages:,} pages")


def _is_fax(image: PIL.Image.Image) -> bool:
    """A standard fax has half as many rows to the inch as columns, so each row is shown twice."""
    across, down = (getattr(image, "tag_v2", {}).get(tag) for tag in RESOLUTIONS)
    if not (isinstance(across, Real) and isinstance(down, Real)):
        return False
    return 1.8 * float(down) < float(across) < 2.2 * float(down) and orientation(image) == 1


def upright_size(image: PIL.Image.Image, content: Content, policy: MediaPolicy) -> Size:
    """Returns the size after EXIF rotation, checked against the policy's limit."""
    width, height = image.width, image.height * (2 if _is_fax(image) else 1)
    policy.check_pixels(width, height, content.name)
    if image.format == "TIFF":  # its reader gives the upright size already
        return width, height
    if image.format == "PNG" and not any(tag in content.data for tag in (b"eXIf", b"type exif", b"adobe.xmp")):
        return width, height  # Pillow would decode the pixels to look for EXIF after them
    return (height, width) if orientation(image) in (5, 6, 7, 8) else (width, height)
