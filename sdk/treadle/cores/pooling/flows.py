"""`embed`, `classify` and `rerank`, over any core."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from treadle.concurrency.flow import Task, Wait
from treadle.cores.pooling.request import Pooled, PoolingRequest, pooling_request
from treadle.types.options import Texts
from treadle_types.options import check_int


@dataclass(frozen=True, slots=True)
class Ranked:
    """A document's place in the result of `rerank`.

    Attributes:
        index: Its position among the documents as they were given.
        score: Its relevance to the query. Higher is better.
    """

    index: int
    score: float


def pooled(core: Any, request: PoolingRequest) -> Task[Pooled]:
    """Submit a request, and wait for its one result."""
    with core.submit(request) as job:
        while not (results := job.take()):
            yield Wait(partial(job.when_ready, each=False))
    result: Pooled = results[-1]
    return result


def embed(core: Any, texts: Texts, **options: Any) -> Task[Any]:
    """A float32 row for each text or, with `per_token`, a list of arrays. A lone string gives its own result."""
    request = pooling_request("embed", [texts] if isinstance(texts, str) else texts, **options)
    result = yield from pooled(core, request)
    rows: Any = result.array
    if request.per_token:
        rows = split_rows(rows, result.tokens)
    return rows[0] if isinstance(texts, str) else rows


def classify(core: Any, texts: Texts, **options: Any) -> Task[Any]:
    """For each text a dict from label to score, a list of them by step, or its spans. A lone string gives its own."""
    request = pooling_request("classify", [texts] if isinstance(texts, str) else texts, **options)
    result = yield from pooled(core, request)
    found: list[Any] = [dict(zip(result.labels, row, strict=True)) for row in result.array.tolist()]
    if request.per_token:
        found = [list(spans) for spans in result.spans]
    elif request.step_marker is not None:
        found = split_rows(found, result.steps)
    return found[0] if isinstance(texts, str) else found


def rerank(
    core: Any, query: str, documents: Iterable[str], top_n: int | None = None, **options: Any
) -> Task[list[Ranked]]:
    """The documents, best first."""
    request = pooling_request("rerank", documents, query, **options)
    limit = None if top_n is None else check_int("top_n", top_n, 1)
    return ranking((yield from pooled(core, request)))[:limit]


def split_rows(rows: Any, counts: Iterable[int]) -> list[Any]:
    """Cut the rows of all inputs into those of each, which has `counts` of them."""
    return [rows[start:end] for start, end in pairwise(accumulate(counts, initial=0))]


def ranking(result: Pooled) -> list[Ranked]:
    """Best first; equal scores keep their order."""
    scored = (Ranked(index, score) for index, (score,) in enumerate(result.array.tolist()))
    return sorted(scored, key=lambda ranked: -ranked.score)
