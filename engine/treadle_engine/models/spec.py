"""What tells one decoder from another. A family is a function from a config to these."""

from dataclasses import dataclass

from treadle_engine.backends.base import Activation, Heads
from treadle_engine.models.rope import Rope


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    heads: Heads
    scale: float
    rope: Rope | None
    window: int = 0
    head_norms: bool = False
    qkv_bias: bool = False
    out_bias: bool = False


@dataclass(frozen=True, slots=True)
class MlpSpec:
    width: int
    activation: Activation
    bias: bool = False


@dataclass(frozen=True, slots=True)
class MoeSpec:
    width: int
    activation: Activation
    experts: int
    top_k: int


@dataclass(frozen=True, slots=True)
class LayerSpec:
    mixer: AttentionSpec
    feed_forward: MlpSpec | MoeSpec


@dataclass(frozen=True, slots=True)
class DecoderSpec:
    vocabulary: int
    width: int
    layers: tuple[LayerSpec, ...]
    max_context: int
    eps: float
    tied: bool
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    prefix: str = "model"  # of the weights' names
