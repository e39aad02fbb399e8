"""The unified Gemma 4 has no encoders: a square of pixels, or a run of samples, is projected straight to a token."""

import math

import numpy as np

from treadle_engine.models.config import Config
from treadle_engine.models.layers.base import Workspace
from treadle_engine.models.towers import Encoding, MediaTensors
from treadle_engine.models.towers.encoder import row_blocks
from treadle_engine.models.towers.gemma4.layers import Embedder
from treadle_engine.models.towers.parts import find_prefix, one_picture, upload
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import MediaError

EPS = 1e-5


class PixelEmbedder:
    def __init__(self, loader: WeightLoader, config: Config, text_width: int) -> None:
        vision, self.ops = config.section("vision_config"), loader.backend
        self.cell = vision.size("patch_size", 16) * vision.size("pooling_kernel_size", 3)
        self.width, self.tokens = vision.size("mm_embed_dim", 3840), config.size("vision_soft_tokens_per_image", 280)
        name = find_prefix(loader, "patch_dense.weight", "model.vision_embedder", "model.embed_vision")
        sizes = {"patch_ln1": 3 * self.cell**2, "patch_ln2": self.width, "pos_norm": self.width}
        self.norms = [loader.norm(f"{name}.{part}", size, EPS, centred=True) for part, size in sizes.items()]
        self.dense = loader.linear({f"{name}.patch_dense": self.width}, 3 * self.cell**2, bias=True)
        table = loader.table(f"{name}.pos_embedding", vision.size("mm_posemb_size", 1120), 2, self.width)
        self.position_embeddings = table.to(self.ops.device, copy=True).unbind(1)  # of columns, and of rows
        name = find_prefix(loader, "embedding_projection.weight", "model.embed_vision", f"{name}.multimodal_embedder")
        self.embedder = Embedder(loader, name, self.width, text_width, vision.number("rms_norm_eps", 1e-6))

    def largest(self) -> MediaTensors:
        cells = min(math.isqrt(self.tokens) + 1, len(self.position_embeddings[0]))
        return {"pixels": np.zeros((1, 3, cells * self.cell, cells * self.cell), np.float32)}

    def __call__(self, tensors: MediaTensors) -> Encoding:
        """`pixels` is [1, 3, height, width], from 0 to 1."""
        ops, cell, (across, down) = self.ops, self.cell, self.position_embeddings
        pixels = one_picture(tensors, multiple=cell, minimum=cell)
        rows, columns = pixels.shape[1] // cell, pixels.shape[2] // cell
        if max(rows, columns) > len(across):
            raise MediaError(f"this model's pictures have at most {len(across) * cell} pixels along an edge")
        workspace = Workspace(ops, rows * columns)
        squares = pixels.reshape(3, rows, cell, columns, cell).transpose(1, 3, 2, 4, 0).reshape(rows * columns, -1)
        hidden = workspace.get("stream", len(squares), self.width, precise=True)
        for block in row_blocks(workspace, len(squares), self.width * squares.shape[1]):
            x = upload(workspace, "squares", squares[block])
            ops.norm(x, x, self.norms[0])
            ops.linear(hidden[block], x, self.dense)
            yield
        ops.norm(hidden, hidden, self.norms[1])
        hidden.view(rows, columns, -1).add_(across[:columns]).add_(down[:rows, None])
        ops.norm(hidden, hidden, self.norms[2])
        return self.embedder(hidden)


class SampleEmbedder:
    def __init__(self, loader: WeightLoader, audio: Config, text_width: int) -> None:
        self.ops, self.width = loader.backend, audio.size("audio_embed_dim", 640)
        self.embedder = Embedder(
            loader, "model.embed_audio", self.width, text_width, audio.number("rms_norm_eps", 1e-6)
        )

    def largest(self) -> MediaTensors:
        return {"samples": np.zeros((1, self.width), np.float32)}

    def __call__(self, tensors: MediaTensors) -> Encoding:
        """`samples` is [tokens, samples in a token]."""
        samples = tensors.get("samples")
        if samples is None or samples.shape[1:] != (self.width,) or not samples.size:
            raise MediaError(f"this model's sounds are `samples` of shape [tokens, {self.width}]")
        yield
        return self.embedder(upload(Workspace(self.ops, len(samples)), "samples", samples))
