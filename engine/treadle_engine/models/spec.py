"""Describes a decoder's architecture. A model family is a function from a config to a `DecoderSpec`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from treadle_engine.backends.base import Activation, BlockSparsity, Heads, Latent, Routing
from treadle_engine.models.rope import Rope


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    """Multi-head or grouped-query attention."""

    heads: Heads
    scale: float  # multiplies the scores, usually head size ** -0.5
    rope: Rope | None
    window: int = 0  # the sliding window in tokens, or 0 for full attention
    head_norms: bool = False  # RMSNorm on each query and key head
    joint_norms: bool = False  # one RMSNorm over all query heads, and one over all key heads
    qkv_bias: bool = False
    out_bias: bool = False
    sinks: bool = False  # a learned attention sink for each query head
    score_cap: float = 0.0  # if not 0, a score s becomes score_cap * tanh(s / score_cap)
    alibi: float = 0.0  # if not 0, the heads have ALiBi slopes down to 2 ** -alibi
    sparsity: BlockSparsity | None = None
    qkv_by_head: bool = False  # `qkv_proj` has each key head's queries, key and value in turn
    gated: bool = False  # each query head has a gate beside it, whose sigmoid multiplies the head's result
    value_norm: bool = False  # RMSNorm without a weight on each value head
    keys_are_values: bool = False  # `k_proj` gives the values too
    borrows: int | None = None  # the layer whose KV cache it shares, having none of its own


@dataclass(frozen=True, slots=True)
class LatentSpec:
    """Multi-head latent attention (MLA), as in DeepSeek."""

    latent: Latent
    scale: float
    rope: Rope
    query_rank: int  # 0: queries come straight from the hidden state
    nope_dim: int  # a head's query and key columns without rope
    value_size: int
    neighbour_pairs: bool  # the stored rope columns pair up as neighbours, not as halves
    bias: bool = False


@dataclass(frozen=True, slots=True)
class RecurrentSpec:
    """A causal convolution, and then the gated delta rule or Mamba-2's selective scan."""

    delta: bool  # the gated delta rule, not Mamba-2
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # the convolution's kernel size
    conv_bias: bool = False
    bias: bool = False


@dataclass(frozen=True, slots=True)
class MambaSpec:
    """A causal convolution, and then Mamba-1's selective scan."""

    channels: int
    state_size: int  # of each channel
    step_rank: int
    taps: int
    conv_bias: bool
    bias: bool
    inner_norms: bool = False  # as in Jamba: RMSNorm on the steps, the keys and the queries


@dataclass(frozen=True, slots=True)
class ShortConvSpec:
    """A causal convolution between two gates, as in LFM2."""

    taps: int
    bias: bool = False


@dataclass(frozen=True, slots=True)
class MlpSpec:
    """An MLP. `width` is its intermediate size."""

    width: int
    activation: Activation
    bias: bool = False
    gated: bool = True
    alternating: bool = False  # the stored gates and ups alternate


@dataclass(frozen=True, slots=True)
class MoeSpec:
    """A mixture of gated MLPs. `width` is one expert's intermediate size."""

    width: int
    activation: Activation
    experts: int
    top_k: int
    routing: Routing = Routing()  # noqa: RUF009 (immutable)
    choice_bias: bool = False  # the checkpoint has the bias of `routing`
    scale: float = 1.0
    bias: bool = False
    alternating: bool = False  # the stored gates and ups alternate
    shared: MlpSpec | None = None  # the shared expert, which every token goes through
    shared_gate: bool = False


StatefulSpec = RecurrentSpec | MambaSpec | ShortConvSpec  # mixers with a state of fixed size, and no KV cache
MixerSpec = AttentionSpec | LatentSpec | StatefulSpec


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """One layer. Its mixer is the block that mixes tokens: attention or a recurrence."""

    mixer: MixerSpec
    feed_forward: MlpSpec | MoeSpec | None

    @property
    def feed_forward_rows(self) -> int:
        """The weights of its MLP or routed experts, divided by the hidden size."""
        block = self.feed_forward
        return 3 * block.width * (block.experts if isinstance(block, MoeSpec) else 1) if block else 0


@dataclass(frozen=True, slots=True)
class DecoderSpec:
    """A whole decoder: its sizes, its layers, and how it differs from Llama's."""

    vocabulary: int
    width: int
    layers: tuple[LayerSpec, ...]
    max_context: int
    eps: float
    tied: bool  # the output head shares the embeddings' weight
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    dummy_tokens: tuple[int, ...] = ()  # ids that were never trained, and get no probability
    norm_offset: float = 0.0  # added to the stored weights of norms
    layer_norms: bool = False  # LayerNorm, not RMSNorm
    norm_bias: bool = False
    embedding_norm: bool = False  # a norm before the first layer
    sandwich: bool = False  # as in Gemma: a norm after each block too, and media rows are not scaled
    post_norm: bool = False  # as in OLMo: a norm after each block, and none before it
    # (beta, span): queries are multiplied by 1 + beta * log(1 + position // span)
    query_growth: tuple[float, int] | None = None
    scaled_layers: bool = False  # each layer ends by multiplying the residual by a stored scalar
    layer_inputs: tuple[int, int] | None = None  # the vocabulary and width of a further embedding for each layer
    bidirectional_media: bool = False
    causal_full_layers: bool = False  # as in Gemma 4: only the windowed layers see media in both directions
    media_token: int | None = None  # whose per-layer inputs the rows of media get
    unused: tuple[str, ...] = ()  # prefixes of weights that a checkpoint may have and we skip
    names: Mapping[str, str] = field(default_factory=dict, hash=False)  # of modules, where they differ from Llama's
