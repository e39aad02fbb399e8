"""A pooling model in this process, as a core."""

import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.cores.pooling.inputs import InputTokenizer
from treadle.cores.pooling.request import Pooled, PoolingRequest
from treadle.types.job import Info, Job
from treadle_engine.options import EngineOptions
from treadle_engine.pooling.batcher import Batcher, PoolingTask
from treadle_engine.pooling.recipe import Recipe, is_pooling, read_recipe
from treadle_engine.pooling.trunk import PoolingInput, Rows
from treadle_engine.runtime import compute
from treadle_engine.tokenizer import Tokenizer
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import ModelError, OverloadedError, RequestError, ServerError
from treadle_types.system.forks import OwningProcess

if TYPE_CHECKING:
    from treadle_engine.pooling.model import PoolingModel

__all__ = ["PoolingCore", "is_pooling"]

DOCUMENT_PROMPTS = ("document", "passage", "corpus")
SCORES: dict[str, Callable[[Rows], Rows]] = {
    "none": lambda logits: logits,
    "tanh": np.tanh,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "softmax": lambda logits: np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)),
}


class PoolingCore:
    def __init__(self, model: str, *, media_policy: object = None, **options: Any) -> None:
        self._options = EngineOptions(**options)
        self._options.refuse_chat_options(model, "pooling")
        self._checkpoint = checkpoint = Checkpoint.open(model, revision=self._options.revision)
        self._recipe = recipe = read_recipe(checkpoint)
        if recipe.rank_activation not in SCORES:
            raise ModelError(f"scores through the activation {recipe.rank_activation} are not supported")
        loaded = compute.aside(partial(_load, checkpoint, recipe, self._options))
        if (tokenizer := Tokenizer.load(checkpoint, self._options.trust_remote_code)) is None:
            raise ModelError(f"{model} has no tokenizer")
        trunk, backend = loaded.trunk, loaded.backend
        self.tokenizer, self.memory_bytes = tokenizer, loaded.memory_bytes
        self._reader = InputTokenizer(checkpoint, tokenizer, recipe, trunk.max_context, trunk.vocabulary)
        self._token_width, self._width = trunk.width, loaded.head.width
        self.batcher = Batcher(loaded, self._options)
        self.tasks = ("classify" if recipe.labels else "embed", *(["rerank"] if len(recipe.labels) < 2 else []))
        self.info = Info(
            backend.name,
            str(backend.device),
            self._options.quantization,
            fallback=False,
            model=model,
            max_context=trunk.max_context,
            format=None,
            kind="pooling",
        )
        self._workers = ThreadPoolExecutor(4, thread_name_prefix="treadle-text")
        self._jobs: set[Job] = set()
        self._door = threading.Lock()
        self._closed = False
        self._process = OwningProcess()
        self.identity = self._identity()  # now, while the files are those that were loaded

    def _identity(self) -> str:
        files = sorted(file for file in self._checkpoint.folder.glob("*") if file.suffix in (".json", ".safetensors"))
        stamps = [[file.name, file.stat().st_size, file.stat().st_mtime_ns] for file in files]
        return json.dumps([stamps, self._options.quantization, self._options.dtype, self.info.max_context])

    def submit(self, request: Any) -> Job:
        self._process.check()
        job, options = Job(), self._options
        with self._door:
            if self._closed or compute.thread.stopped:
                job.fail(ServerError("the model is closed"))
            elif len(self._jobs) >= options.max_waiting + options.max_sequences:
                job.fail(OverloadedError(f"too many requests are waiting (max_waiting is {options.max_waiting})"))
            else:
                self._jobs.add(job)
                self._workers.submit(self._start, request, job)
        return job

    def close(self) -> None:
        if not self._process.is_current:
            return
        with self._door:
            self._closed = True
        for job in self._jobs.copy():
            self._fail(job, ServerError("the model is closed"))
        self._workers.shutdown(wait=False, cancel_futures=True)
        compute.thread.finish(self.batcher.close)

    def _start(self, request: Any, job: Job) -> None:
        try:
            self._check(request)
            inputs = []
            for tokens in self._read(request):
                if job.cancelled or self._closed:
                    return self._jobs.discard(job)
                inputs.append(tokens)
        except BaseException as error:  # raised again in the reader's thread
            return self._fail(job, error)
        finish = partial(self._finish, request, job, [len(tokens.ids) for tokens in inputs])
        if not inputs:
            return finish([np.empty((0, self._width), np.float32)])
        work = PoolingTask(inputs, finish, partial(self._fail, job), request.per_token, request.priority)

        def cancel() -> None:
            work.cancel()
            self._jobs.discard(job)

        job.on_cancel(cancel)
        return self.batcher.submit(work)

    def _check(self, request: Any) -> None:
        name = self.info.model
        if not isinstance(request, PoolingRequest) or request.task not in self.tasks:
            asked = request.task if isinstance(request, PoolingRequest) else "generate"
            raise ModelError(f"{name} cannot {asked}; it can {' and '.join(self.tasks)}")
        width = self._token_width if request.per_token else self._width
        if (request.dimensions or 0) > width:
            raise RequestError(f"dimensions is {request.dimensions}, and the vectors of {name} have only {width}")
        if request.prompt_name not in (None, *self._recipe.prompts):
            known = ", ".join(self._recipe.prompts)
            raise RequestError(f"{name} has no prompt named {request.prompt_name!r:.60}; it has {known}")

    def _read(self, request: PoolingRequest) -> Iterator[PoolingInput]:
        prompts, default = self._recipe.prompts, self._recipe.default_prompt
        read = partial(self._reader.read, truncate=request.truncate)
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
            return self._fail(job, error)
        self._jobs.discard(job)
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

    def _fail(self, job: Job, error: BaseException) -> None:
        self._jobs.discard(job)
        job.fail(error)


def _load(checkpoint: Checkpoint, recipe: Recipe, options: EngineOptions) -> "PoolingModel":
    from treadle_engine.pooling.model import PoolingModel  # loads torch

    return PoolingModel(checkpoint, recipe, options)
