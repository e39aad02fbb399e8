"""Converts any pixel format to upright, opaque 8-bit RGB."""

import contextlib
import io
import struct
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from treadle_multimodal.io.policy import MediaPolicy
from treadle_types.errors import MediaError

ORIENTATION = 0x0112
BITS_PER_SAMPLE, PHOTOMETRIC, WHITE_IS_ZERO = 258, 262, 0  # TIFF
LIGHT, DARK = 225, 70  # levels of grey that cannot be made out on white, and on black
EXIF_TRANSPOSES = {
    2: PIL.Image.Transpose.FLIP_LEFT_RIGHT,
    3: PIL.Image.Transpose.ROTATE_180,
    4: PIL.Image.Transpose.FLIP_TOP_BOTTOM,
    5: PIL.Image.Transpose.TRANSPOSE,
    6: PIL.Image.Transpose.ROTATE_270,
    7: PIL.Image.Transpose.TRANSVERSE,
    8: PIL.Image.Transpose.ROTATE_90,
}


def orientation(image: PIL.Image.Image) -> int:
    try:
        return int(image.getexif().get(ORIENTATION, 1))
    except (SyntaxError, TypeError, ValueError, struct.error):  # bad metadata does not spoil the picture
        return 1


def to_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    """Applies the EXIF orientation, flattens transparency and converts to 8-bit RGB."""
    image.load()  # before the orientation is read: a TIFF is turned as it loads
    turn = EXIF_TRANSPOSES.get(orientation(image))
    if image.mode == "F" or image.mode.startswith("I"):
        image = _from_high_depth_gray(image)
    if image.mode == "CMYK":
        image = _from_cmyk(image)
    if image.has_transparency_data:
        layer = image.convert("LA" if image.mode == "La" else "RGBA").convert("RGBA")
        image = PIL.Image.new("RGB", image.size, _background(layer))
        image.paste(layer, mask=layer)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def _background(layer: PIL.Image.Image) -> str:
    """Chooses the colour behind transparent pixels: white, unless light shapes would vanish on it."""
    step = max(layer.size) // 2048 + 1
    opacity, grey = (np.asarray(part)[::step, ::step] for part in (layer.getchannel("A"), layer.convert("L")))
    is_drawn = opacity > opacity.max() // 2
    around = np.pad(is_drawn, 1, "edge")
    outline = grey[is_drawn & ~(around[:-2, 1:-1] & around[2:, 1:-1] & around[1:-1, :-2] & around[1:-1, 2:])]
    if not outline.size or (outline >= LIGHT).mean() < 0.25 or is_drawn.mean() > 0.9:
        return "white"
    return "grey" if (outline <= DARK).mean() > 0.05 else "black"


def image_to_bmp(source: Any, name: str, policy: MediaPolicy) -> bytes:
    """Saves a PIL image or an array as an uncompressed BMP, so that later steps handle only bytes."""
    image = source if isinstance(source, PIL.Image.Image) else _from_array(np.asarray(source), name, policy)
    policy.check_pixels(*image.size, name)
    if image.format != "MPO" and getattr(image, "is_animated", False):
        raise MediaError(f"{name} has several frames; give its file for every page, or `image.copy()` for this one")
    file = io.BytesIO()
    to_rgb(image).save(file, "BMP")
    return file.getvalue()


def _from_array(array: NDArray[Any], name: str, policy: MediaPolicy) -> PIL.Image.Image:
    if array.ndim == 3 and array.shape[2] > 4 and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.dtype.kind not in "buif" or array.ndim not in (2, 3) or array.shape[2:] not in ((), (2,), (3,), (4,)):
        raise MediaError(f"{name} is {array.dtype}{list(array.shape)}; a picture is numbers, [height, width, 1 to 4]")
    policy.check_pixels(array.shape[1], array.shape[0], name)
    return PIL.Image.fromarray(array if array.dtype == np.uint8 else _to_uint8(array, _white_level(array)))


def _white_level(values: NDArray[Any]) -> int:
    """The value of white. Types that do not fix it get the smallest usual range that holds their values."""
    if values.dtype.kind == "u" and values.dtype.itemsize == 2:
        return 65535
    low, high = float(values.min()), float(values.max())
    if not (low >= 0 and high < 2**32):  # NaN fails too
        raise ValueError(f"its values run from {low:g} to {high:g}; scale them to 0..1 or 0..255")
    if values.dtype.kind in "bf" and high < 1.5:  # filters overshoot a little
        return 1
    return next(white for white in (255, 65535, 2**31 - 1, 2**32 - 1) if high < white + 1)


def _to_uint8(values: NDArray[Any], white: int) -> NDArray[np.uint8]:
    scaled = values.astype(np.float32)
    scaled *= 255 / white
    return np.rint(scaled, out=scaled).clip(0, 255, out=scaled).astype(np.uint8)


def _from_high_depth_gray(image: PIL.Image.Image) -> PIL.Image.Image:
    """Scales grey levels to 8 bits. Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    gray = _to_uint8(values, 4095 if tags.get(BITS_PER_SAMPLE) == (12,) else _white_level(values))
    if tags.get(PHOTOMETRIC) == WHITE_IS_ZERO:
        gray = 255 - gray
    if "transparency" in image.info:
        gray[values == image.info["transparency"]] = 255
    return PIL.Image.fromarray(gray)


def _from_cmyk(image: PIL.Image.Image) -> PIL.Image.Image:
    if profile := image.info.get("icc_profile"):
        from PIL import ImageCms

        with contextlib.suppress(ImageCms.PyCMSError):  # viewers also show a file whose profile is unusable
            screen = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    return image
