"""From a pooled result to each route's body."""

import time
from base64 import b64encode
from collections.abc import Iterable
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic_core import to_json

from treadle.cores.pooling import Pooled, PoolingRequest
from treadle.cores.pooling.flows import ranking as ranked
from treadle.cores.pooling.flows import split_rows
from treadle.server.api.pooling.body import ClassifyBody, EmbeddingsBody, RerankBody

B = TypeVar("B")


class ParsedPooling(NamedTuple, Generic[B]):
    """A pooling route's body, with the request that it gives."""

    id: str
    model: str
    body: B
    request: PoolingRequest


def embeddings(parsed: ParsedPooling[EmbeddingsBody], result: Pooled) -> bytes:
    vectors: Any = result.array
    if parsed.request.per_token:
        vectors = split_rows(vectors, result.tokens)

    def item(index: int, vector: Any) -> dict[str, Any]:
        packed = parsed.body.encoding_format == "base64"
        values = b64encode(vector.astype("<f4").tobytes()).decode() if packed else vector.tolist()
        shape = {"shape": vector.shape} if parsed.request.per_token else {}
        return {"object": "embedding", "index": index, "embedding": values, **shape}

    return _body(parsed, result, "data", (item(*numbered) for numbered in enumerate(vectors)))


def classes(parsed: ParsedPooling[ClassifyBody], result: Pooled) -> bytes:
    labels = result.labels

    def scored(row: Any) -> dict[str, Any]:
        return {"label": labels[row.argmax()], "probs": row.tolist(), "num_classes": len(labels)}

    found: Iterable[dict[str, Any]] = map(scored, result.array)
    if parsed.request.per_token:
        found = ({"spans": spans} for spans in result.spans)
    elif parsed.request.step_marker is not None:
        found = ({"steps": list(map(scored, rows))} for rows in split_rows(result.array, result.steps))
    items = ({"index": index, **item} for index, item in enumerate(found))
    return _body(parsed, result, "data", items, labels=labels)


def ranking(parsed: ParsedPooling[RerankBody], result: Pooled) -> bytes:
    texts = parsed.request.inputs if parsed.body.return_documents else None
    items = (
        {"index": document.index, "relevance_score": document.score}
        | ({"document": {"text": texts[document.index]}} if texts else {})
        for document in ranked(result)[: parsed.body.top_n or None]
    )
    return _body(parsed, result, "results", items)


def _body(parsed: ParsedPooling[B], result: Pooled, key: str, items: Iterable[object], **members: object) -> bytes:
    """Items are written one by one: a single call would keep the interpreter from every other stream for seconds."""
    usage = {"prompt_tokens": sum(result.tokens), "total_tokens": sum(result.tokens)}
    head = {"id": parsed.id, "object": "list", "created": int(time.time()), "model": parsed.model, "usage": usage}
    return b'%s,"%s":[%s]}' % (to_json(head | members)[:-1], key.encode(), b",".join(map(to_json, items)))
