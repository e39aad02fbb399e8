"""The core for a pooling model in this process."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.cores.host import Host, HostedJob
from treadle.cores.pooling.flows import split_rows
from treadle.cores.pooling.inputs import InputTokenizer
from treadle.cores.pooling.request import Pooled, PoolingRequest
from treadle.cores.pooling.spans import WordTokenizer, WordWindows, find_spans
from treadle.cores.pooling.steps import StepTokenizer
from treadle.types.job import Job
from treadle_engine import EngineOptions, PoolingInput, PoolingTask, Rows
from treadle_multimodal import MediaPolicy
from treadle_types.errors import ModelError, RequestError

if TYPE_CHECKING:
    from treadle_engine import PoolingEngine  # noqa: F401


DOCUMENT_PROMPTS = ("document", "passage", "corpus")
SCORES: dict[str, Callable[[Rows], Rows]] = {
    "none": lambda logits: logits,
    "tanh": np.tanh,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "softmax": lambda logits: np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)),
}


class PoolingCore(Host["PoolingEngine"]):
    """Tokenizes a request's inputs, and turns the engine's rows into vectors, scores or spans."""

    def __init__(self, model: str, *, media_policy: MediaPolicy | None = None, **options: Any) -> None:
        from treadle_engine import PoolingEngine  # loads torch

        super().__init__(engine := PoolingEngine(model, EngineOptions(**options)), "pooling", media_policy)
        self._recipe = recipe = engine.recipe
        if recipe.rank_activation not in SCORES:
            raise ModelError(f"scores through the activation {recipe.rank_activation} are not supported")
        self.tokenizer = engine.tokenizer
        self._inputs = InputTokenizer(engine.checkpoint, self.tokenizer, recipe, engine.max_context, engine.vocab_size)
        self.tasks: tuple[str, ...] = (
            "classify" if recipe.labels else "embed",
            *(["rerank"] if len(recipe.labels) < 2 else []),
        )
        if recipe.token_head:
            self.tasks = tuple(dict.fromkeys(("classify", *self.tasks)))
            self._words = WordTokenizer(self.tokenizer, engine.max_context, engine.vocab_size)
            self._steps = StepTokenizer(engine.checkpoint, self.tokenizer, engine.max_context, engine.vocab_size)

    def _identity_settings(self, line: int) -> list[Any]:
        return [self.info.quantization, self.engine.options.dtype, self.info.max_context]

    def _start(self, request: Any, job: HostedJob) -> None:
        self._check(request)
        if request.task == "classify" and request.per_token:
            return self._start_labelling(request, job)
        inputs = []
        for tokens in self._tokenize(request):
            if self._is_stopped(job):
                return None
            inputs.append(tokens)
        lengths = [len(encoded.ids) for encoded in inputs]
        return self._submit(request, job, inputs, partial(self._finish, request, job, lengths))

    def _start_labelling(self, request: PoolingRequest, job: HostedJob) -> None:
        texts = []
        for text in request.inputs:
            if self._is_stopped(job):
                return
            texts.append(self._words.read(str(text), request.truncate))

        def finish(results: list[Rows]) -> None:  # a long text's spans would hold up the compute thread
            job.run_on(self._pool, partial(self._finish_labelling, request, texts, results))

        self._submit(request, job, [window for words in texts for window in words.windows], finish)

    def _submit(
        self, request: PoolingRequest, job: Job, inputs: list[PoolingInput], finish: Callable[[list[Rows]], None]
    ) -> None:
        if not inputs:
            return finish([])
        task = PoolingTask(inputs, finish, job.fail, request.per_token and request.task == "embed", request.priority)
        job.on_cancel(task.cancel)
        return self.engine.submit(task)

    def _check(self, request: Any) -> None:
        name = self.info.model
        if not isinstance(request, PoolingRequest) or request.task not in self.tasks:
            requested = request.task if isinstance(request, PoolingRequest) else "generate"
            raise ModelError(f"{name} cannot {requested}; it can {' and '.join(self.tasks)}")
        if request.task == "classify":
            self._check_classifier(request)
        width = self.engine.hidden_size if request.per_token else self.engine.output_size
        if (request.dimensions or 0) > width:
            raise RequestError(f"dimensions is {request.dimensions}, and the vectors of {name} have only {width}")
        if request.prompt_name not in (None, *self._recipe.prompts):
            known = ", ".join(self._recipe.prompts)
            raise RequestError(f"{name} has no prompt named {request.prompt_name!r:.60}; it has {known}")

    def _check_classifier(self, request: PoolingRequest) -> None:
        name, head = self.info.model, self._recipe.token_head
        if request.per_token and not (head and head.labels_words):
            raise ModelError(f"per_token needs a token classifier, and {name} is not one")
        if request.step_marker is not None and not head:
            raise ModelError(f"step_marker needs a model that scores tokens, and {name} scores only whole texts")
        if head and not (self._recipe.labels or request.per_token or request.step_marker is not None):
            remedy = "per_token=True for spans, or step_marker" if head.labels_words else "step_marker"
            raise ModelError(f"{name} scores tokens, and not whole texts; give {remedy} for each step's scores")

    def _tokenize(self, request: PoolingRequest) -> Iterator[PoolingInput]:
        prompts, default = self._recipe.prompts, self._recipe.default_prompt
        read = partial(self._inputs.read, truncate=request.truncate)
        if (marker := request.step_marker) is not None:
            yield from (self._steps.read(item, marker, f"input {i}") for i, item in enumerate(request.inputs))
        elif request.query is None:
            named = default if request.prompt_name is None else prompts[request.prompt_name]
            yield from read(request.inputs, named if request.prompt is None else request.prompt, subject="input")
        elif self._recipe.labels:
            yield from read(request.inputs, default, subject="document", query=request.query)
        else:  # an embedding model ranks by cosine
            yield from read([request.query], prompts["query"] or default, subject="")
            prompt = next((prompts[name] for name in DOCUMENT_PROMPTS if prompts.get(name)), default)
            yield from read(request.inputs, prompt, subject="document")

    def _finish(self, request: PoolingRequest, job: Job, tokens: list[int], results: list[Rows]) -> None:
        try:
            steps: tuple[int, ...] = ()
            if request.step_marker is None:
                rows, labels = self._joined(results, self.engine.output_size), self._recipe.labels
                default = self._recipe.rank_activation if request.task == "rerank" else self._recipe.label_activation
                rows = _scores(request, rows, default) if labels else self._vectors(request, rows)
            else:
                (rows, labels), steps = self._token_scores(request, results), tuple(map(len, results))
            if request.task == "rerank" and not self._recipe.labels:
                rows = (rows[1:] * rows[0]).sum(1, keepdims=True)
            result = Pooled(rows.astype("<f4", copy=False).tobytes(), rows.shape[1], tokens, labels, steps)
        except Exception as error:
            return job.fail(error)
        return job.put(result, last=True)

    def _finish_labelling(
        self, request: PoolingRequest, texts: list[WordWindows], results: list[Rows], job: Job
    ) -> None:
        rows, labels = self._token_scores(request, results)
        scores = split_rows(rows, (len(words.bounds) for words in texts))
        spans = [find_spans(words, text_scores, labels) for words, text_scores in zip(texts, scores, strict=True)]
        tokens = [sum(len(window.ids) for window in words.windows) for words in texts]
        job.put(Pooled(b"", len(labels), tokens, labels, spans=spans), last=True)

    def _token_scores(self, request: PoolingRequest, results: list[Rows]) -> tuple[Rows, tuple[str, ...]]:
        head = self._recipe.token_head
        assert head
        return _scores(request, self._joined(results, len(head.labels)), head.activation), head.labels

    def _joined(self, results: list[Rows], width: int) -> Rows:
        rows = np.concatenate(results) if results else np.empty((0, width), np.float32)
        if not np.isfinite(rows).all():
            raise ModelError(f"{self.info.model} gave values that are not finite; try dtype='float32'")
        return rows

    def _vectors(self, request: PoolingRequest, vectors: Rows) -> Rows:
        dimensions = None if request.per_token else self._recipe.dimensions
        is_unit_length = self._recipe.normalize and not request.per_token
        vectors = vectors[:, : request.dimensions or dimensions]
        if (is_unit_length or request.task == "rerank") if request.normalize is None else request.normalize:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors


def _scores(request: PoolingRequest, logits: Rows, activation: str) -> Rows:
    requested = {None: activation, True: "softmax" if activation == "softmax" else "sigmoid", False: "none"}
    return SCORES[requested[request.normalize]](logits)
