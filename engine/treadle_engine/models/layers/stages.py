"""Divides a decoder's layers among the stages of a pipeline."""

from itertools import accumulate, pairwise

from treadle_engine.models.spec import DecoderSpec
from treadle_engine.sharding.split import ShardSpec
from treadle_types.errors import ModelError


def stage_layers(spec: DecoderSpec, split: ShardSpec) -> range:
    """The layers of this pipeline stage. Stages hold about as many weights each, the last one counting the head."""
    count = len(spec.layers)
    borrowed = [(getattr(layer.mixer, "borrows", None), index) for index, layer in enumerate(spec.layers)]
    # A layer must be in the same stage as the one whose KV cache it shares.
    cuts = [
        cut
        for cut in range(1, count)
        if not any(lender is not None and lender < cut <= borrower for lender, borrower in borrowed)
    ]
    if split.stages > len(cuts) + 1:
        raise ModelError(
            f"pipeline_parallel={split.stages} is more than the {len(cuts) + 1} stages that this model allows"
        )
    # Roughly the layers' parameters, divided by the hidden size.
    cost_before = list(accumulate((3 * spec.width + layer.feed_forward_rows for layer in spec.layers), initial=0))
    edges = [0]
    for stage in range(1, split.stages):
        wanted = (cost_before[-1] + spec.vocabulary) * stage / split.stages
        free = [cut for cut in cuts[: len(cuts) - (split.stages - 1 - stage)] if cut > edges[-1]]
        edges.append(min((abs(cost_before[cut] - wanted), cut) for cut in free)[1])
    return range(*list(pairwise([*edges, count]))[split.stage])
