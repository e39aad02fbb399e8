"""The engine for embedding, reranking and classification models."""

from functools import partial

from treadle_engine.options import EngineOptions
from treadle_engine.pooling.batcher import Batcher, PoolingTask
from treadle_engine.pooling.model import PoolingModel
from treadle_engine.pooling.recipe import read_recipe
from treadle_engine.runtime import compute
from treadle_engine.runtime.device_check import checked_options
from treadle_engine.runtime.engine import BaseEngine
from treadle_engine.tokenizer import Tokenizer
from treadle_types.errors import ModelError


class PoolingEngine(BaseEngine):
    """Loads a pooling model and its tokenizer, and queues tasks for it from any thread."""

    def __init__(self, model: str, options: EngineOptions) -> None:
        super().__init__(model, options)
        self.recipe = read_recipe(self.checkpoint)
        self.options = options = checked_options(self.checkpoint, options)
        loaded = self._load_weights(partial(PoolingModel, self.checkpoint, self.recipe, options))
        if (tokenizer := Tokenizer.load(self.checkpoint, options.trust_remote_code)) is None:
            raise ModelError(f"{model} has no tokenizer")
        self.tokenizer = tokenizer
        self.backend_name, self.device = loaded.backend.name, str(loaded.backend.device)
        self.max_context, self.vocab_size = loaded.trunk.max_context, loaded.trunk.vocabulary
        self.hidden_size, self.output_size = loaded.trunk.width, loaded.head.width
        self.batcher, self.quantization = Batcher(loaded, options), loaded.quantization

    @property
    def memory_bytes(self) -> int:
        return self.batcher.memory_bytes

    def submit(self, task: PoolingTask) -> None:
        """Queue a task, whose callbacks get its result or its error."""
        self.check_open()
        compute.compute_thread.post(partial(self.batcher.add, task))

    def _unload(self) -> None:
        compute.compute_thread.finish(self.batcher.close)
