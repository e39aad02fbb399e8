"""A checkpoint's own draft head (multi-token prediction): one more layer, which guesses the token after next."""

from dataclasses import replace

from torch import Tensor

from treadle_engine.models.decoder import Decoder, Layer
from treadle_engine.models.layers.base import ForwardContext
from treadle_engine.models.spec import StatefulSpec
from treadle_types.errors import ModelError


class DraftHead:
    """The multi-token prediction (MTP) layer, which shares the decoder's embeddings and output head.

    DeepSeek and GLM store it as one more layer, and Qwen under `mtp`.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, spec, count = decoder, decoder.spec, len(decoder.spec.layers)
        draft_parts = replace(decoder.parts, projections=[])  # adapters leave it alone
        parts = layer = draft_parts / "layers" / count
        names = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
        if "eh_proj.weight" not in parts:
            parts = replace(draft_parts, prefix="mtp.")
            layer, names = parts / "layers.0", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
        attending = [other for other in spec.layers if not isinstance(other.mixer, StatefulSpec)]
        if f"{names[2]}.weight" not in parts or not attending:
            raise ModelError("speculation='head' needs a checkpoint with a draft head (MTP), and this one has none")
        self._norms = parts.norm(names[0]), parts.norm(names[1])
        self._join = parts.projection(parts.rows(names[2], spec.width, 2 * spec.width))
        self.layer, self.norm = Layer(layer, attending[-1], count), parts.norm(names[3])

    def __call__(self, ctx: ForwardContext, out: Tensor) -> None:
        """Turns `out` [rows, width] from the next tokens' embeddings into the draft's hidden states.

        It reads the residual stream and the rotary buffers of the pass just run.
        """
        ops, width = ctx.ops, self._decoder.spec.width
        x, both = ctx.buffer("normalized", width), ctx.buffer("embedding and state", 2 * width)
        ops.norm(x, out, self._norms[0])
        ops.blend(both[:, :width], x)
        ops.norm(x, ctx.buffer("stream", width), self._decoder.norm)
        ops.norm(x, x, self._norms[1])
        ops.blend(both[:, width:], x)
        self._join(ctx, out, both)
        self.layer(ctx, out, self._decoder.spec.residual_scale)
