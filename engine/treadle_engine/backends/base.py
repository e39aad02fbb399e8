"""The `Backend` protocol: the fused ops from which every model is built.

Ops write into buffers that the caller planned, and read lengths and page tables from fixed ones, so that a step can
be recorded once and replayed. Activations are [rows, width]. Index tensors are int32 and live on the host.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from treadle_engine.backends.sampling import SampleInput, SampleOutput
from treadle_engine.quantization.formats import MatrixFormat, Weight

# "clamped_silu" is gpt-oss's: quick_gelu of at most 7, and the ups that it gates become clamp(up, -7, 7) + 1.
# "gegelu" is Phi-3-small's: the same with 20 for 7.
Activation = Literal[
    "none", "silu", "gelu", "gelu_tanh", "relu", "quick_gelu", "sigmoid", "tanh", "clamped_silu", "gegelu"
]
CLAMP_LIMITS: dict[Activation, int] = {"clamped_silu": 7, "gegelu": 20}
Matrix = Any  # a packed weight, opaque outside the backend whose `matrix` made it
PackCache = Callable[[int, Callable[[], Tensor]], Tensor]  # (size, pack) -> packed bytes, from disk if they are there
Step = Callable[[int], None]  # given n, computes the first n rows of its buffers


class Norm(NamedTuple):
    """The parameters of an RMSNorm or a LayerNorm."""

    weight: Tensor  # float32 [width]
    eps: float
    bias: Tensor | None = None  # float32 [width]
    centred: bool = False  # LayerNorm, not RMSNorm
    group: int = 0  # if not 0, each group of this many columns is normalized separately


class Heads(NamedTuple):
    """Attention's head counts and head size. A row of `qkv` holds the query, key and then value heads."""

    queries: int
    keys: int
    size: int

    @property
    def qkv_width(self) -> int:
        return (self.queries + 2 * self.keys) * self.size


class BlockSparsity(NamedTuple):
    """Which blocks of keys a query sees. Block b holds a sequence's tokens from position b * `block` on.

    A query sees the last `local` blocks, counting its own. Of the earlier ones, query head h sees the vertical blocks:
    those where b + offset + h * step is a multiple of `stride`.
    """

    block: int  # tokens, in whole pages
    local: int
    stride: int
    offset: int
    step: int

    def from_head(self, first: int) -> BlockSparsity:
        """The same pattern, for the heads from `first` on when they are numbered from 0."""
        return self._replace(offset=(self.offset + first * self.step) % self.stride)


class Batch(NamedTuple):
    """Where each row of a step lies in the paged cache.

    Row r is token `positions[r]` of the sequence whose page table starts at `pages[tables[r]]`.

    A sequence's rows are consecutive, and share their entry of `tables` with no other sequence.
    """

    positions: Tensor  # int32 [rows]
    tables: Tensor  # int32 [rows], offsets into `pages`
    pages: Tensor  # int32 [entries], all the sequences' page tables end to end
    reach: Tensor | None = None  # int32 [rows], non-decreasing: the last position that a row sees, if not its own
    slots: Tensor | None = None  # int32 [rows], the slot of each row's recurrent state
    # int32 [rows], 1 where the row's logits will not be read. Attention may round those rows about as the cache does.
    unread: Tensor | None = None

    def first(self, rows: int) -> Batch:
        columns = (None if column is None else column[:rows] for column in (self.reach, self.slots, self.unread))
        return Batch(self.positions[:rows], self.tables[:rows], self.pages, *columns)


class Routing(NamedTuple):
    """How a router chooses and weights experts.

    An expert's score is the softmax or the sigmoid of its logit. The chosen experts' scores are their weights.
    """

    sigmoid: bool = False
    normalize: bool = True  # the weights are divided by their sum
    groups: int = 1  # of consecutive experts; a group's score is its best one, or with `sigmoid` its best two added
    top_groups: int = 1  # only these groups' experts can be chosen
    bias: Tensor | None = None  # [experts], added to the scores for choosing but not for weighting
    scales: Tensor | None = None  # [experts], multiplies each expert's weight last of all


class Experts(NamedTuple):
    """The weights of one mixture-of-experts layer."""

    router: Matrix  # [experts, hidden]
    up: Matrix  # [experts, 2 * intermediate, hidden], gated
    down: Matrix  # [experts, hidden, intermediate]
    top_k: int
    activation: Activation
    routing: Routing = Routing()


class Latent(NamedTuple):
    """The sizes of multi-head latent attention (MLA).

    A token is cached as `rank` latent columns and `rope_dim` rotary columns, which all heads share.
    """

    heads: int
    rank: int
    rope_dim: int

    @property
    def size(self) -> int:
        return self.rank + self.rope_dim


class LatentWeights(NamedTuple):
    """The projections that come before latent attention."""

    down: Matrix  # x -> the compressed query, then the latent, then the key's rotary columns
    query_norm: Norm | None
    # Gives all heads' non-rotary columns, then their rotary ones. If None, `down` gave those.
    query_up: Matrix | None
    latent_norm: Norm


class UpProjections(NamedTuple):
    """The projection from a latent to each head's key and value, for the two forms of latent attention.

    The expanded form applies it to every cached token. The absorbed form applies it to the queries and the results
    instead, and attends to the latents themselves, which are wider. So it is cheaper only for a few rows.
    """

    expand: Matrix  # from `rank` to each head's non-rotary key columns and then its values
    absorb: Matrix  # an expert for each head, from its non-rotary query columns to `rank`
    values: Matrix  # an expert for each head, from `rank` to its values
    expand_from: int  # a sequence with this many rows in a step should be expanded; 0 for never


class Recurrence(NamedTuple):
    """The sizes and parameters of a linear recurrence: Mamba-2's selective scan, or the gated delta rule.

    Each value head has a state S of [key_size, value_size], and consecutive ones share a query and key head.

    For each token, with step = softplus(gate + bias): S = exp(rate * step) * S, then S += key (x) update, and the
    result is query S.
    In a selective scan (Mamba-2), update = step * value, and skip * value is added to the result.
    Under the gated delta rule, which has no `skip`, update = sigmoid(second gate) * (value - key S). Queries and keys
    are first divided by sqrt(their sum of squares + 1e-6), and queries also by sqrt(key_size).
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    rates: Tensor  # these three are [value_heads]
    bias: Tensor
    skip: Tensor | None


class ChannelRecurrence(NamedTuple):
    """The parameters of Mamba-1's selective scan, whose state S is [state_size, channels].

    For each token, with a step = softplus(gate) for each channel: S = exp(rates * step) * S + key (x) (step * value),
    and the result is query S + skip * value.
    """

    rates: Tensor  # [state_size, channels]
    skip: Tensor  # [channels]


class Backend(Protocol):
    """The ops that a device must supply. Unless an op says otherwise, `out` and `x` are [rows, width]."""

    name: str
    device: torch.device
    overlaps: bool  # asynchronous: ops return before the device has run them, and `sample` waits only when read

    def resolve_dtype(self, requested: str, stored: str) -> str:
        """The model's dtype, from the `dtype` option and the checkpoint's own."""

    def buffer(self, rows: int, width: int, precise: bool = False) -> Tensor:
        """Allocates [rows, width] for activations: float32 if `precise`, and otherwise perhaps of the model's dtype."""

    def matrix(
        self,
        form: MatrixFormat,
        load: Callable[[], Weight],
        bias: Tensor | None = None,
        pack_cache: PackCache | None = None,
    ) -> Matrix:
        """Packs a weight for `linear` or `moe`. `load` is not called if `pack_cache` has the packed bytes."""

    def kv_cache(self, pages: int, heads: Heads, dtype: str) -> Tensor:
        """One layer's cache, indexed first by page. The layout is the backend's own.

        `dtype` is the model's, or one of `BYTE_TYPES`, which scale each token's key and value in each head.
        """

    def latent_cache(self, pages: int, latent: Latent, dtype: str) -> Tensor:
        """Like `kv_cache`, for latent attention. `BYTE_TYPES` scale the latent and rotary columns separately."""

    def record(self, step: Step, max_rows: int) -> Step:
        """A faster equivalent of `step`, which must call nothing but ops, each on the first `rows` rows of buffers.

        The buffers' later rows may be overwritten; caches and states are touched only by those `rows`.
        """

    def embed(self, out: Tensor, table: Tensor, ids: Tensor, scale: float = 1.0, accumulate: bool = False) -> None:
        """out = (or +=) scale * table[ids]. If `overlaps`, the id -1 - i is the token of row i of the last `sample`."""

    def norm(self, out: Tensor, x: Tensor, norm: Norm, accumulate: bool = False) -> None:
        """out = (or +=) the norm of each row of `x`."""

    def blend(
        self,
        out: Tensor,
        x: Tensor,
        gate: Tensor | None = None,
        activation: Activation = "none",
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        """out = (or +=) scale * x * activation(gate). `gate` is as wide as `x`, or has one column.

        Each of the three may be a range of a buffer's columns. `x` is clamped as the ups of a gated matrix are.
        """

    def linear(
        self,
        out: Tensor,
        x: Tensor,
        matrix: Matrix,
        activation: Activation = "none",
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        """out = (or +=) scale * activation(x W' + bias). In a gated matrix, the activated gates multiply the ups.

        `out` may be a range of a buffer's columns. If it is as wide as a gated matrix's gates and ups together, it
        gets those, and there is no activation.
        """

    def linear_by_head(self, out: Tensor, x: Tensor, matrix: Matrix) -> None:
        """Multiplies each head by its own matrix: x [rows, heads * inputs] to out [rows, heads * outputs]."""

    def moe(
        self,
        out: Tensor,
        x: Tensor,
        experts: Experts,
        scale: float = 1.0,
        router_input: Tensor | None = None,
        counts: Tensor | None = None,
    ) -> None:
        """out += scale * the weighted outputs of each row's top experts. The router reads `router_input`, or `x`.

        The number of rows that each expert got is added to `counts`, which is int64 and on the device.
        """

    def rotary(self, out: Tensor, positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> None:
        """A row of `out` is scale times the cosines, and then the sines, of position * frequencies.

        With several axes, the angles are the product of positions [rows, axes] and frequencies [axes, count].
        """

    def rope(
        self,
        qkv: Tensor,
        heads: Heads,
        cache: Tensor | None,
        batch: Batch | None,
        rotary: Tensor | None,
        norms: Sequence[Norm] | None = None,
    ) -> None:
        """Normalizes and rotates each query and key head in place, and writes keys and values to the cache, if any.

        `qkv` is [rows, qkv_width]. `rotary` is [rows, rope_dim], and a head's first rope_dim columns are rotated:
        column i with column i + rope_dim / 2.
        `norms` are the queries', the keys' and perhaps the values', with one `eps`.
        """

    def attention(
        self,
        out: Tensor,
        qkv: Tensor,
        heads: Heads,
        cache: Tensor,
        batch: Batch,
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
        cap: float = 0.0,
        slopes: Tensor | None = None,
        distance_bias: Tensor | None = None,
        sparsity: BlockSparsity | None = None,
    ) -> None:
        """Each query attends to its sequence's cached tokens up to its reach.

        `qkv` is [rows, qkv_width], and `out` is [rows, query heads * head size].
        If `window` is not 0, it sees only `window - 1` tokens before its own, and pages before those are not read.
        `sinks` is [query heads]: one more score for each, whose value is zero.
        If `cap` is not 0, a scaled score s becomes cap * tanh(s / cap).
        `slopes` is [query heads], for ALiBi: a score then loses its slope times the key's distance from the reach.
        `distance_bias`, float32 [query heads, 2 * d + 1], is added to scores as in T5: column d + i is for a key i
        positions after its query, and the outer columns are for all keys that are farther.
        With `sparsity`, it sees only that pattern's blocks. Kernels do not read the pages that no query sees.
        """

    def encoder_attention(
        self, out: Tensor, qkv: Tensor, heads: Heads, scale: float, starts: Tensor, rounded: bool = False
    ) -> None:
        """Bidirectional attention within sequences packed end to end. Row r's sequence begins at row `starts[r]`.

        If `rounded`, a backend may round the products' inputs to 8 bits.
        """

    def latent_prepare(
        self,
        queries: Tensor,
        x: Tensor,
        latent: Latent,
        weights: LatentWeights,
        cache: Tensor,
        batch: Batch,
        rotary: Tensor,
    ) -> None:
        """Projects hidden states, writes their latents to the cache, and fills `queries`.

        A row of `queries` has each head's non-rotary columns and then its rotary ones.
        """

    def latent_attention(
        self, out: Tensor, queries: Tensor, latent: Latent, up: UpProjections, cache: Tensor, batch: Batch, scale: float
    ) -> None:
        """Causal attention over the keys and values that `up` gives. `out` is [rows, heads * value size]."""

    def causal_conv(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        state: Tensor,
        batch: Batch,
        silu: bool = True,
    ) -> None:
        """out = silu(bias + each column's last few inputs, oldest first, times `weight` [taps, width]).

        With `silu=False` there is no activation.
        `state`, float32 [slots, (taps - 1) * width], keeps the earlier inputs. Before position 0 they are zero.
        """

    def scan(self, out: Tensor, qkv: Tensor, gates: Tensor, rule: Recurrence, state: Tensor, batch: Batch) -> None:
        """Advances each sequence's recurrent state over its rows, as `Recurrence` defines.

        A row of `gates` has each value head's gate and then, under the delta rule, each one's second gate.

        `state` is float32 [slots, value_heads * key_size * value_size], and counts as zero at position 0.
        """

    def channel_scan(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        gates: Tensor,
        rule: ChannelRecurrence,
        state: Tensor,
        batch: Batch,
    ) -> None:
        """Advances each sequence's state over its rows, as `ChannelRecurrence` defines.

        `queries` and `keys` are [rows, state_size]. `out`, `values` and `gates` are [rows, channels].
        `state` is float32 [slots, state_size * channels], and counts as zero at position 0.
        """

    def sample(self, logits: Tensor, draws: Sequence[SampleInput]) -> Sequence[SampleOutput]:
        """Draws a token from each row of `logits` [rows, vocabulary]. It may overwrite them, and cannot be recorded."""
