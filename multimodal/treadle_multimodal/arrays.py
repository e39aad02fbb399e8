"""Converts in-memory embeddings and video frames to files, so that later steps handle only bytes."""

import io
import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from treadle_multimodal.image.picture import read_pictures
from treadle_multimodal.io.file_bytes import Content
from treadle_multimodal.io.policy import MediaPolicy, one_line
from treadle_multimodal.sources import fetch
from treadle_types.errors import MediaError


@dataclass(frozen=True)
class EmbeddingRows:
    """A precomputed embedding, given in place of a picture."""

    content: Content = field(repr=False)
    values: NDArray[np.float32] = field(repr=False)  # [rows, width]


def embedding_to_npy(source: Any) -> Content:
    """Saves an array or a tensor as a float32 .npy file."""
    file = io.BytesIO()
    try:
        tensor = source.detach().float().cpu() if hasattr(source, "detach") else source  # numpy has no bfloat16
        np.save(file, np.ascontiguousarray(tensor, np.float32))
    except (TypeError, ValueError) as error:
        raise MediaError(f"the given embedding is not an array of numbers: {one_line(error)}") from error
    return Content("the given embedding", file.getvalue())


def read_embedding(content: Content) -> EmbeddingRows:
    """Reads a .npy file of floats. It avoids np.load, which would allocate whatever shape the header claims."""
    file = io.BytesIO(content.data)
    npy: Any = np.lib.format
    try:
        major, _ = npy.read_magic(file)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
        if dtype.kind != "f" or len(shape) < 2 or min(shape) <= 0:
            raise ValueError(f"it is {dtype}{list(shape)}")
        values = np.frombuffer(content.data, dtype, math.prod(shape), file.tell())
    except Exception as error:  # the header's parser raises errors of many types
        raise MediaError(
            f"{content.name} is not a whole .npy file of [rows, width] floats: {one_line(error)}"
        ) from error
    rows = values.reshape(shape, order="F" if fortran_order else "C").reshape(-1, shape[-1]).astype(np.float32, "C")
    if not np.isfinite(rows).all():
        raise MediaError(f"{content.name} has values that are not finite")
    return EmbeddingRows(content, rows)


def frames_to_video(source: Any, fps: float, policy: MediaPolicy) -> Content:
    """Encodes pictures, or a [frames, height, width, 3] array, as a lossless video at the first frame's size."""
    import av

    name, file = "the given frames", io.BytesIO()
    if len(getattr(source, "shape", (0,) * 4)) != 4 or not len(source):
        raise MediaError("a video in memory is a list of pictures, or an array of [frames, height, width, 3]")
    rate = Fraction(min(max(fps, 1e-3), 1e3)).limit_denominator(10_000)
    with av.open(file, "w", format="nut") as container:
        stream: Any = container.add_stream("rawvideo", rate)
        stream.pix_fmt = "rgb24"
        for count, item in enumerate(source):
            image = _decode_frame(item, policy)
            if not count:
                stream.width, stream.height = image.size
            frame = av.VideoFrame.from_ndarray(np.asarray(image.resize((stream.width, stream.height))), "rgb24")
            frame.pts, frame.time_base = count, 1 / rate
            container.mux(stream.encode(frame))
            policy.check_size(file.tell(), name)
    return Content(name, file.getvalue())


def _decode_frame(source: Any, policy: MediaPolicy) -> PIL.Image.Image:
    content = fetch(source, policy)
    if len(pictures := read_pictures(content, policy)) != 1:
        raise MediaError(f"{content.name} is not one picture, as a frame must be")
    return pictures[0].decode()
