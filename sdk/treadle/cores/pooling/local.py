"""The core for a pooling model in this process."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.cores.host import Host
from treadle.cores.pooling.inputs import InputTokenizer
from treadle.cores.pooling.request import Pooled, PoolingRequest
from treadle.types.job import Job
from treadle_engine import EngineOptions, PoolingInput, PoolingTask, Rows, is_pooling
from treadle_multimodal import MediaPolicy
from treadle_types.errors import ModelError, RequestError

if TYPE_CHECKING:
    from treadle_engine import PoolingEngine  # noqa: F401

__all__ = ["PoolingCore", "is_pooling"]

DOCUMENT_PROMPTS = ("document", "passage", "corpus")
SCORES: dict[str, Callable[[Rows], Rows]] = {
    "none": lambda logits: logits,
    "tanh": np.tanh,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "softmax": lambda logits: np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)),
}


class PoolingCore(Host["PoolingEngine"]):
    def __init__(self, model: str, *, media_policy: MediaPolicy | None = None, **options: Any) -> None:
        from treadle_engine import PoolingEngine  # loads torch

        super().__init__(engine := PoolingEngine(model, EngineOptions(**options)), "pooling", media_policy)
        self._recipe = recipe = engine.recipe
        if recipe.rank_activation not in SCORES:
            raise ModelError(f"scores through the activation {recipe.rank_activation} are not supported")
        self.tokenizer = engine.tokenizer
        self._inputs = InputTokenizer(engine.checkpoint, self.tokenizer, recipe, engine.max_context, engine.vocab_size)
        self.tasks = ("classify" if recipe.labels else "embed", *(["rerank"] if len(recipe.labels) < 2 else []))
        self._pool = self._new_pool(4, "text")

    def _identity_settings(self, line: int) -> list[Any]:
        return [self.info.quantization, self.engine.options.dtype, self.info.max_context]

    def _pool_for(self, request: Any) -> ThreadPoolExecutor:
        return self._pool

    def _start(self, request: Any, job: Job) -> None:
        self._check(request)
        inputs = []
        for tokens in self._tokenize(request):
            if self._is_stopped(job):
                return None
            inputs.append(tokens)
        finish = partial(self._finish, request, job, [len(tokens.ids) for tokens in inputs])
        if not inputs:
            return finish([np.empty((0, self.engine.output_size), np.float32)])
        task = PoolingTask(inputs, finish, job.fail, request.per_token, request.priority)
        job.on_cancel(task.cancel)
        return self.engine.submit(task)

    def _check(self, request: Any) -> None:
        name = self.info.model
        if not isinstance(request, PoolingRequest) or request.task not in self.tasks:
            asked = request.task if isinstance(request, PoolingRequest) else "generate"
            raise ModelError(f"{name} cannot {asked}; it can {' and '.join(self.tasks)}")
        width = self.engine.hidden_size if request.per_token else self.engine.output_size
        if (request.dimensions or 0) > width:
            raise RequestError(f"dimensions is {request.dimensions}, and the vectors of {name} have only {width}")
        if request.prompt_name not in (None, *self._recipe.prompts):
            known = ", ".join(self._recipe.prompts)
            raise RequestError(f"{name} has no prompt named {request.prompt_name!r:.60}; it has {known}")

    def _tokenize(self, request: PoolingRequest) -> Iterator[PoolingInput]:
        prompts, default = self._recipe.prompts, self._recipe.default_prompt
        read = partial(self._inputs.read, truncate=request.truncate)
        if request.query is None:
            named = default if request.prompt_name is None else prompts[request.prompt_name]
            yield from read(request.inputs, named if request.prompt is None else request.prompt, what="input")
        elif self._recipe.labels:
            yield from read(request.inputs, default, what="document", query=request.query)
        else:  # an embedding model ranks by cosine
            yield from read([request.query], prompts["query"] or default, what="")
            prompt = next((prompts[name] for name in DOCUMENT_PROMPTS if prompts.get(name)), default)
            yield from read(request.inputs, prompt, what="document")

    def _finish(self, request: PoolingRequest, job: Job, tokens: list[int], results: list[Rows]) -> None:
        try:
            rows = np.concatenate(results)
            if not np.isfinite(rows).all():
                raise ModelError(f"{self.info.model} gave values that are not finite; try dtype='float32'")
            rows = self._scores(request, rows) if self._recipe.labels else self._vectors(request, rows)
            if request.task == "rerank" and not self._recipe.labels:
                rows = (rows[1:] * rows[0]).sum(1, keepdims=True)
            result = Pooled(rows.astype("<f4", copy=False).tobytes(), rows.shape[1], tokens, self._recipe.labels)
        except Exception as error:
            return job.fail(error)
        return job.put(result, last=True)

    def _scores(self, request: PoolingRequest, logits: Rows) -> Rows:
        own = self._recipe.rank_activation if request.task == "rerank" else self._recipe.label_activation
        asked = {None: own, True: "softmax" if own == "softmax" else "sigmoid", False: "none"}
        return SCORES[asked[request.normalize]](logits)

    def _vectors(self, request: PoolingRequest, vectors: Rows) -> Rows:
        dimensions, usual = (None, False) if request.per_token else (self._recipe.dimensions, self._recipe.normalize)
        vectors = vectors[:, : request.dimensions or dimensions]
        if (usual or request.task == "rerank") if request.normalize is None else request.normalize:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors
