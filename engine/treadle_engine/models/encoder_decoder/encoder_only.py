"""T5's encoder without its decoder, as the trunk of an embedding model."""

from collections.abc import Generator, Sequence
from typing import Any

from torch import Tensor

from treadle_engine.models.encoder_decoder.families import EncoderDecoderSpec
from treadle_engine.models.encoder_decoder.passes import EncoderPass
from treadle_engine.models.encoder_decoder.stack import Stack
from treadle_engine.models.layers.base import Workspace
from treadle_engine.options import EngineOptions
from treadle_engine.scheduling.pages import pages_for
from treadle_engine.scheduling.plan import Chunk
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import ModelError


class T5Encoder:
    def __init__(
        self, loader: WeightLoader, spec: EncoderDecoderSpec, max_context: int, options: EngineOptions
    ) -> None:
        self.width, self.vocabulary, self.max_context = spec.encoder.layer.width, spec.vocabulary, max_context
        ops, max_rows = loader.backend, max(options.step_tokens, max_context)
        name = loader.first_of("shared.weight", "encoder.embed_tokens.weight")
        table = loader.table(name, spec.vocabulary, self.width)
        stack = Stack(loader, "encoder", spec, spec.encoder, table.to(ops.device))
        if f"encoder.block.{spec.encoder.layers}.layer.0.layer_norm.weight" in loader:
            raise ModelError(f"the weights have more layers than the {spec.encoder.layers} in config.json")
        space, pages = Workspace(ops, max_rows), pages_for(max_rows) + options.max_sequences
        self._stream = space.get("stream", max_rows, self.width)
        self._encode = EncoderPass(space, self._stream, stack, pages, loader.dtype)

    def states(self, batch: Sequence[tuple[Any, ...]]) -> Generator[None, None, Tensor]:
        """The final states [tokens, width] of the inputs, each of which starts with its array of token ids."""
        self._encode([Chunk(ids.tolist(), 0, range(pages_for(len(ids))), spans=[(0, len(ids))]) for ids, *_ in batch])
        yield
        return self._stream[: sum(len(ids) for ids, *_ in batch)].float()
