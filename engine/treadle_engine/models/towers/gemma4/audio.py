"""Gemma 4's audio tower: a Conformer over a spectrogram, with a token for every four frames."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from treadle_engine.models.config import Config, Unsupported
from treadle_engine.models.layers.base import Workspace
from treadle_engine.models.towers import Encoding, MediaTensors
from treadle_engine.models.towers.gemma4.layers import ClippedLinear, Embedder
from treadle_engine.models.towers.parts import with_defaults
from treadle_engine.weights.loader import WeightLoader
from treadle_engine.weights.rows import WeightRows
from treadle_types.errors import MediaError, ModelError

NAME = "model.audio_tower"
DEFAULTS = {
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "conv_kernel_size": 5,
    "residual_weight": 0.5,
    "attention_chunk_size": 12,
    "attention_context_left": 13,
    "attention_logit_cap": 50.0,
    "use_clipped_linears": True,
    "rms_norm_eps": 1e-6,
    "output_proj_dims": 1536,
}
EPS = 1e-6  # of the norms for which the config has no say
MAX_FRAMES = 3000  # in a window of 30 seconds


class FeedForward:
    """A Conformer's MLP, whose output is scaled and added to the residual."""

    def __init__(self, loader: WeightLoader, name: str, audio: Config) -> None:
        width, clipped = audio.size("hidden_size"), audio.flag("use_clipped_linears")
        self.up = ClippedLinear(loader, f"{name}.ffw_layer_1", 4 * width, width, clipped)
        self.down = ClippedLinear(loader, f"{name}.ffw_layer_2", width, 4 * width, clipped)
        self.before, after = (loader.norm(f"{name}.{part}_layer_norm", width, EPS) for part in ("pre", "post"))
        self.after = after._replace(weight=after.weight * audio.number("residual_weight"))

    def __call__(self, workspace: Workspace, residual: Tensor, x: Tensor) -> None:
        workspace.backend.norm(x, residual, self.before)
        hidden = functional.silu(self.up(workspace, workspace.get("hidden", len(x), 4 * x.shape[1]), x), inplace=True)
        workspace.backend.norm(residual, self.down(workspace, x, hidden), self.after, accumulate=True)


class LocalAttention:
    """Each row attends to itself and the few before it, with a learned key for each distance."""

    def __init__(self, loader: WeightLoader, layer: str, audio: Config) -> None:
        name, width, clipped = f"{layer}.self_attn", audio.size("hidden_size"), audio.flag("use_clipped_linears")
        self.heads, self.cap = audio.size("num_attention_heads"), audio.number("attention_logit_cap")
        self.qkv = [ClippedLinear(loader, f"{name}.{part}_proj", width, width, clipped) for part in "qkv"]
        self.out = ClippedLinear(loader, f"{name}.post", width, width, clipped)
        self.before, self.after = (loader.norm(f"{layer}.norm_{part}_attn", width, EPS) for part in ("pre", "post"))
        size = width // self.heads
        self.query_scale = functional.softplus(loader.vector(f"{name}.per_dim_scale", size)) / size**0.5 / math.log(2)
        distances = torch.arange(audio.size("attention_chunk_size", maximum=4096))
        angles = distances[:, None] * 10_000 ** -torch.linspace(0, 1, width // 2)
        projection = loader.floats(WeightRows.of(f"{name}.relative_k_proj", width, width))
        keys = torch.cat([angles.sin(), angles.cos()], 1) @ projection.T
        self.distance_keys = keys.view(-1, self.heads, size).to(loader.backend.device)  # [distances, heads, size]

    def __call__(self, workspace: Workspace, residual: Tensor, x: Tensor) -> None:
        workspace.backend.norm(x, residual, self.before)
        rows = len(x)
        queries, keys, values = (  # each [rows, heads, size]
            linear(workspace, workspace.get(name, *x.shape), x).float().view(rows, self.heads, -1)
            for name, linear in zip("qkv", self.qkv, strict=True)
        )
        queries, keys = queries * self.query_scale, keys * math.log2(1 + math.e)
        distances = range(min(len(self.distance_keys), rows))
        scores = queries.new_full((len(distances), rows, self.heads), -math.inf)
        for distance in distances:
            products = (queries[distance:] * (keys[: rows - distance] + self.distance_keys[distance])).sum(-1)
            scores[distance, distance:] = (products / self.cap).tanh() * self.cap
        weights, attended = scores.softmax(0)[..., None], torch.zeros_like(values)
        for distance in distances:
            attended[distance:].addcmul_(weights[distance, distance:], values[: rows - distance])
        mixed = workspace.get("mixed", *x.shape).copy_(attended.flatten(1))
        workspace.backend.norm(residual, self.out(workspace, x, mixed), self.after, accumulate=True)


class Convolution:
    """A gated linear unit, and then a causal convolution of each column."""

    def __init__(self, loader: WeightLoader, name: str, audio: Config) -> None:
        width, clipped, eps = audio.size("hidden_size"), audio.flag("use_clipped_linears"), audio.number("rms_norm_eps")
        self.up = ClippedLinear(loader, f"{name}.linear_start", 2 * width, width, clipped)
        self.down = ClippedLinear(loader, f"{name}.linear_end", width, width, clipped)
        self.before, self.norm = (loader.norm(f"{name}.{part}_norm", width, eps) for part in ("pre_layer", "conv"))
        taps = loader.vector(f"{name}.depthwise_conv1d.weight", width, 1, audio.size("conv_kernel_size"))
        self.taps = taps[:, 0].T.flip(0).contiguous()  # [distances, width]

    def __call__(self, workspace: Workspace, residual: Tensor, x: Tensor) -> None:
        workspace.backend.norm(x, residual, self.before)
        gated = functional.glu(self.up(workspace, workspace.get("hidden", len(x), 2 * x.shape[1]), x).float())
        convolved = torch.zeros_like(gated)
        for distance, tap in enumerate(self.taps[: len(x)]):
            convolved[distance:].addcmul_(gated[: len(x) - distance], tap)
        workspace.backend.norm(x, convolved, self.norm)
        residual += self.down(workspace, workspace.get("mixed", *x.shape), functional.silu(x, inplace=True))


class ConformerLayer:
    def __init__(self, loader: WeightLoader, name: str, audio: Config) -> None:
        self.blocks = (
            FeedForward(loader, f"{name}.feed_forward1", audio),
            LocalAttention(loader, name, audio),
            Convolution(loader, f"{name}.lconv1d", audio),
            FeedForward(loader, f"{name}.feed_forward2", audio),
        )
        self.norm = loader.norm(f"{name}.norm_out", audio.size("hidden_size"), EPS)

    def slices(self, workspace: Workspace, residual: Tensor) -> Iterator[None]:
        """Updates `residual` [rows, width] in place, and yields after each block."""
        for block in self.blocks:
            block(workspace, residual, workspace.get("normalized", *residual.shape))
            yield
        workspace.backend.norm(residual, residual, self.norm)


class AudioTower:
    def __init__(self, loader: WeightLoader, audio: Config, text_width: int) -> None:
        audio, self.ops = with_defaults(audio, DEFAULTS), loader.backend
        self.width, self.outputs = width, outputs = audio.size("hidden_size"), audio.size("output_proj_dims")
        self.eps, name = audio.number("rms_norm_eps"), f"{NAME}.subsample_conv_projection"
        looks_one_chunk_back = audio.size("attention_context_left") == audio.size("attention_chunk_size") + 1
        if (
            audio.get("attention_context_right")
            or not looks_one_chunk_back
            or audio.get("hidden_act", "silu") != "silu"
        ):
            raise Unsupported("Gemma 4's audio tower is supported only with silu, and attention to one chunk before")
        first, second = map(int, audio.numbers("subsampling_conv_channels", 2, [128, 32]))
        if width % (2 * audio.size("num_attention_heads")) or first % 4:
            raise ModelError("the sizes in audio_config do not divide evenly")
        self.bands = first  # as transformers assumes
        self.convolutions = [
            (
                loader.vector(f"{name}.layer{i}.conv.weight", channels, inputs, 3, 3),
                loader.vector(f"{name}.layer{i}.norm.weight", channels),
            )
            for i, (channels, inputs) in enumerate([(first, 1), (second, first)])
        ]
        self.projection = loader.linear({f"{name}.input_proj_linear": width}, self.bands // 4 * second)
        depth = audio.size("num_hidden_layers", maximum=4096)
        self.layers = [ConformerLayer(loader, f"{NAME}.layers.{i}", audio) for i in range(depth)]
        self.out = loader.linear({f"{NAME}.output_proj": outputs}, width, bias=True)
        self.embedder = Embedder(loader, "model.embed_audio", outputs, text_width, self.eps)

    def largest(self) -> MediaTensors:
        return {"mel": np.zeros((MAX_FRAMES, self.bands), np.float32), "frames": np.array([MAX_FRAMES])}

    def __call__(self, tensors: MediaTensors) -> Encoding:
        """`mel` is [frames, bands]: windows end to end, each heard alone. `frames` has their lengths."""
        mel, frames = tensors.get("mel"), tensors.get("frames", np.zeros(0))
        if mel is None or frames.ndim != 1 or not frames.size or mel.shape != (frames.sum(), self.bands):
            raise MediaError(
                f"this model's sounds are `mel` of shape [frames, {self.bands}], and its windows' `frames`"
            )
        if not all(1 <= count <= MAX_FRAMES for count in frames):
            raise MediaError(f"a window of sound has from 1 to {MAX_FRAMES} `frames`")
        workspace, tokens = Workspace(self.ops, -(-int(frames.max()) // 4)), []
        for window in np.split(mel, frames.cumsum()[:-1]):
            features = yield from self._subsample(window)
            residual = workspace.get("stream", len(features), self.width, precise=True)
            self.ops.linear(residual, features, self.projection)
            for layer in self.layers:
                yield from layer.slices(workspace, residual)
            self.ops.linear(out := workspace.get("output", len(residual), self.outputs), residual, self.out)
            tokens.append(self.embedder(out))
        return torch.cat(tokens)

    def _subsample(self, mel: NDArray[Any]) -> Encoding:
        """Two convolutions that each halve the frames and the bands. Returns [rows, bands / 4 * channels]."""
        x = torch.tensor(mel, dtype=torch.float32, device=self.ops.device)[..., None]  # [frames, bands, channels]
        for kernel, norm in self.convolutions:
            x = functional.conv2d(x.permute(2, 0, 1), kernel, stride=2, padding=1).permute(1, 2, 0)
            x = functional.layer_norm(x, norm.shape, norm, eps=self.eps).relu_()
            yield
        return x.flatten(1).contiguous()
