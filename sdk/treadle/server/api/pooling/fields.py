"""From a body to a `PoolingRequest`. Each route takes the fields of its schema, and refuses any other by name."""

from collections.abc import Mapping, Sized
from typing import Any

from treadle.cores.pooling import PoolingRequest, pooling_request
from treadle.cores.pooling.inputs import special_frame
from treadle.intake.sampling import check_int
from treadle.server.api.common.fields import Fields
from treadle.server.http.errors import HttpError
from treadle.server.settings import Settings
from treadle_engine.tokenizer import Tokenizer

MAX_PER_TOKEN_INPUTS = 64  # each can give a vector for every token of the context
OPENAI_VOCABULARY = 100_277  # of cl100k_base, the tokenizer of its embedding models

_TEXT, _FLAG, _COUNT = {"type": "string"}, {"type": "boolean"}, {"type": "integer", "minimum": 1}
_IDS = {"type": "array", "items": {"type": "integer", "minimum": 0}}
_INPUT = {"anyOf": [_TEXT, _IDS, {"type": "array", "items": {"anyOf": [_TEXT, _IDS]}}]}
_DOCUMENT = {"anyOf": [_TEXT, {"type": "object", "properties": {"text": _TEXT}, "required": ["text"]}]}
_SHARED = {
    "model": _TEXT,
    "user": _TEXT,
    "priority": {"type": "integer", "description": "Lower goes first."},
    "truncate_prompt_tokens": {"type": "integer", "minimum": -1, "description": "-1 is the model's context."},
    "normalize": _FLAG | {"description": "Unit vectors or probabilities; by default, as the checkpoint says."},
    "use_activation": _FLAG | {"description": "False is `normalize: false`."},
}


def _schema(*required: str, **properties: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties | _SHARED, "required": required, "additionalProperties": False}


EMBEDDINGS = _schema(
    "input",
    input=_INPUT,
    dimensions=_COUNT,
    encoding_format={"enum": ["float", "base64"]},
    tokenizer={"enum": ["model"], "description": "Says that token ids in `input` are the model's own."},
    per_token=_FLAG,
    prompt_name=_TEXT,
    prompt=_TEXT,
)
RERANK = _schema(
    "query",
    "documents",
    query=_TEXT,
    documents={"type": "array", "items": _DOCUMENT},
    top_n={"type": "integer", "minimum": 0, "description": "0 is all of them."},
    return_documents=_FLAG,
)
CLASSIFY = _schema("input", input=_INPUT)


def read_embeddings(body: dict[str, Any], most: int) -> PoolingRequest:
    options = _options(body, EMBEDDINGS)
    if body.get("encoding_format", "float") not in ("float", "base64"):
        raise HttpError(400, "encoding_format must be 'float' or 'base64'", param="encoding_format")
    Fields(body).word("tokenizer", ["model"], "model")
    options |= {name: body.get(name) for name in ("dimensions", "per_token", "prompt_name", "prompt")}
    inputs = _inputs(body["input"])
    _check_count(inputs, most, body.get("per_token") is True)
    return pooling_request("embed", inputs, **options)


def check_token_ids(request: PoolingRequest, tokenizer: Tokenizer) -> None:
    """On OpenAI's route, ids are usually those of OpenAI's tokenizer, which mean other words to any other model.

    So they are taken only between the model's own special tokens, if no text of OpenAI's is likely to have those.
    """
    before, _, after, _ = special_frame(tokenizer, 1)
    is_distinctive = bool(before and after) or any(token >= OPENAI_VOCABULARY for token in (*before, *after))
    for index, ids in enumerate(request.inputs):
        if isinstance(ids, str):
            continue
        if not (is_distinctive and [*ids[: len(before)], *ids[len(ids) - len(after) :]] == [*before, *after]):
            raise HttpError(
                400,
                f"input {index} is token ids that may be another tokenizer's. Send text: LangChain's OpenAIEmbeddings "
                'does so with check_embedding_ctx_length=False. If they are the model\'s own, add "tokenizer": "model"',
                "unknown_tokenizer",
                "input",
            )


def read_classify(body: dict[str, Any], most: int) -> PoolingRequest:
    options = _options(body, CLASSIFY)
    _check_count(inputs := _inputs(body["input"]), most)
    return pooling_request("classify", inputs, **options)


def read_rerank(body: dict[str, Any], most: int) -> PoolingRequest:
    options, documents = _options(body, RERANK), body["documents"]
    check_int("top_n", body.get("top_n", 0), 0)
    if not isinstance(documents, list):
        raise HttpError(400, "documents must be a list of strings, or of objects with only a text", param="documents")
    _check_count(documents, most)
    texts = [item["text"] if isinstance(item, dict) and item.keys() == {"text"} else item for item in documents]
    return pooling_request("rerank", texts, body["query"], **options)


def check_size(request: PoolingRequest, settings: Settings) -> None:
    _check_count(request.inputs, settings.max_inputs, request.per_token)


def _check_count(inputs: Sized, most: int, per_token: bool = False) -> None:
    if len(inputs) > (limit := min(most, MAX_PER_TOKEN_INPUTS) if per_token else most):
        kind = " with per_token" if per_token else ""
        raise HttpError(400, f"the request has {len(inputs):,} inputs; the limit{kind} is {limit:,}", "too_many_inputs")


def _inputs(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list) or not value:
        raise HttpError(400, "input must be a string, token ids, or a list of one or more of either", param="input")
    return [value] if isinstance(value[0], int) else value


def _options(body: dict[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """The options that every route has, by their names in the SDK."""
    fields = Fields(body)
    fields.finish(schema["properties"])
    for name, kind in schema["properties"].items():
        if name in schema["required"]:
            fields.need(name, object)
        elif kind.get("type") == "boolean":
            fields.flag(name)
    normalize = body.get("normalize")
    if body.get("use_activation") is False:
        if normalize:
            raise HttpError(400, "normalize and use_activation disagree; give one", param="normalize")
        normalize = False
    kept = body.get("truncate_prompt_tokens")
    if kept is not None:
        kept = True if kept == -1 else check_int("truncate_prompt_tokens, unless it is -1,", kept, 1)
    return {"truncate": kept, "normalize": normalize, "priority": body.get("priority")}
