"""Picture files: the header when a request is made, the pixels only when the model needs them."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import PIL.Image

from treadle_multimodal.pixels import orientation, to_rgb
from treadle_multimodal.policy import MediaPolicy, one_line
from treadle_multimodal.sources import Content
from treadle_types.errors import MediaError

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
    "AVIF": (rb"....ftyp(avi[fs]|mif1.{4,16}avif)", "PIL.AvifImagePlugin"),
    "HEIF": (rb"....ftyp(hei[cxms]|mif1)", "pillow_heif.HeifImagePlugin"),
}
PAGED = ("TIFF", "HEIF")
SUBFILE_TYPE, THUMBNAIL_OR_MASK = 254, 0b101  # a TIFF tag and its flags
REMEMBERED_FILES = 4096

_headers: dict[tuple[str, MediaPolicy], list[tuple[int, int, int]]] = {}


@dataclass(frozen=True, slots=True)
class Picture:
    """One page of a file. `width` and `height` are those of the upright picture."""

    content: Content = field(repr=False)
    digest: str  # SHA-256 of the whole file
    frame: int
    width: int
    height: int

    def decode(self) -> PIL.Image.Image:
        with _opened(self.content) as image:
            if self.frame != image.tell():
                image.seek(self.frame)
            # Pillow has a lower limit of its own, for the whole process. It yields only to a picture that passed ours.
            if self.width * self.height > (PIL.Image.MAX_IMAGE_PIXELS or float("inf")):
                PIL.Image.MAX_IMAGE_PIXELS = self.width * self.height
            return to_rgb(image)


def picture_format(data: bytes) -> str | None:
    return next((name for name, (signature, _) in FORMATS.items() if re.match(signature, data[:64], re.DOTALL)), None)


def read_pictures(content: Content, policy: MediaPolicy) -> list[Picture]:
    digest = hashlib.sha256(content.data).hexdigest()
    if (pages := _headers.get((digest, policy))) is None:
        if len(_headers) >= REMEMBERED_FILES:
            _headers.clear()
        with _opened(content) as image:
            frames = _frames(image, content.name, policy)
            pages = [(frame, *_upright_size(image, content, policy)) for frame in frames]
        _headers[digest, policy] = pages
    return [Picture(content, digest, *page) for page in pages]


@contextlib.contextmanager
def _opened(content: Content) -> Iterator[PIL.Image.Image]:
    kind = picture_format(content.data) or ""
    try:
        importlib.import_module(FORMATS[kind][1])
    except ImportError as error:
        raise MediaError(f"{content.name} is a HEIC picture, which needs `pip install pillow-heif`") from error
    try:
        # Not PIL.Image.open, which applies Pillow's pixel limit in place of the policy's.
        yield PIL.Image.OPEN[kind][0](io.BytesIO(content.data), "")
    except MediaError:
        raise
    except Exception as error:  # decoders raise errors of a dozen unrelated types
        raise MediaError(f"{content.name} is a damaged or truncated {kind} file: {one_line(error)}") from error


def _frames(image: PIL.Image.Image, name: str, policy: MediaPolicy) -> Iterator[int]:
    """Moves `image` to each page in turn."""
    if image.format not in PAGED:
        # A phone's JPEG may hold previews and depth maps (MPO); its first frame is the photo.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise MediaError(f"{name} is an animation, and video is not supported; give its frames as pictures")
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


def _upright_size(image: PIL.Image.Image, content: Content, policy: MediaPolicy) -> tuple[int, int]:
    width, height = image.size
    policy.check_pixels(width, height, content.name)
    if image.format == "TIFF":  # its reader gives the upright size already
        return width, height
    if image.format == "PNG" and not any(tag in content.data for tag in (b"eXIf", b"type exif", b"adobe.xmp")):
        return width, height  # Pillow would decode the pixels to look for EXIF after them
    return (height, width) if orientation(image) in (5, 6, 7, 8) else (width, height)
