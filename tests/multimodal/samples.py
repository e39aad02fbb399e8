"""Pictures made for the tests."""

import io

import numpy as np
import PIL.Image

from treadle_multimodal import load
from treadle_types.media import Media


def photo(width=64, height=48, seed=0):
    """Smooth colours that differ in every corner."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return PIL.Image.fromarray(coarse).resize((width, height), PIL.Image.Resampling.BICUBIC)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def seen(source):
    """The pixels that a model would be shown."""
    (picture,) = load(Media(source))
    image = picture.decode()
    assert (image.mode, image.size) == ("RGB", (picture.width, picture.height))
    return np.asarray(image).astype(int)


def distance(pixels, image):
    return np.abs(pixels - np.asarray(image.convert("RGB")).astype(int)).mean()
