"""The bodies of the pooling routes, each of which gives a `PoolingRequest`. That checks most of their values."""

from abc import abstractmethod
from collections.abc import Sized
from typing import Any, Literal

from pydantic import Field, SkipValidation

from treadle.cores.pooling import PoolingRequest, pooling_request
from treadle.cores.pooling.inputs import special_tokens_around
from treadle.server.api.common.body import Body, FieldError, ModelName, NonNegativeInt, PositiveInt
from treadle.server.http.errors import HttpError
from treadle.server.settings import ServerSettings
from treadle_engine import Tokenizer
from treadle_types.options import check_int

MAX_PER_TOKEN_INPUTS = 64  # each can give a vector for every token of the context
OPENAI_VOCABULARY = 100_277  # of cl100k_base, the tokenizer of its embedding models

PoolingInput = SkipValidation[str | list[NonNegativeInt] | list[str | list[NonNegativeInt]]]


class PoolingBody(Body):
    model: ModelName = None
    priority: SkipValidation[int | None] = Field(None, description="Lower goes first.")
    truncate_prompt_tokens: SkipValidation[int | None] = Field(None, description="-1 is the model's context.")
    normalize: bool | None = Field(None, description="Unit vectors or probabilities; default: as the checkpoint says.")
    use_activation: bool = Field(True, description="False is `normalize: false`.")

    ignored = ("user",)

    @abstractmethod
    def request(self, max_inputs: int) -> PoolingRequest:
        """The checked request. The time that this takes grows with the body."""

    def _keywords(self) -> dict[str, Any]:
        """The options that every route has, by their names in the SDK."""
        if self.normalize and not self.use_activation:
            raise FieldError("normalize", "and use_activation disagree; give one")
        if (kept := self.truncate_prompt_tokens) is not None:
            kept = True if kept == -1 else check_int("truncate_prompt_tokens, unless it is -1,", kept, 1)
        normalize = self.normalize if self.use_activation else False
        return {"truncate": kept, "normalize": normalize, "priority": self.priority}


class EmbeddingsBody(PoolingBody):
    input: PoolingInput
    dimensions: SkipValidation[PositiveInt | None] = None
    encoding_format: Literal["float", "base64"] = "float"
    tokenizer: Literal["model"] | None = Field(None, description="Says that token ids in `input` are the model's own.")
    per_token: bool = False
    prompt_name: SkipValidation[str | None] = None
    prompt: SkipValidation[str | None] = None

    def request(self, max_inputs: int) -> PoolingRequest:
        options = self._keywords() | self.pick(("dimensions", "per_token", "prompt_name", "prompt"))
        _check_count(inputs := _inputs(self.input), max_inputs, self.per_token)
        return pooling_request("embed", inputs, **options)


class ClassifyBody(PoolingBody):
    input: PoolingInput
    per_token: bool = Field(False, description="Gives a token classifier's spans.")
    step_marker: SkipValidation[str | None] = Field(None, description="Gives scores wherever this text ends a step.")

    def request(self, max_inputs: int) -> PoolingRequest:
        _check_count(inputs := _inputs(self.input), max_inputs)
        return pooling_request("classify", inputs, **self._keywords() | self.pick(("per_token", "step_marker")))


class RerankDocument(Body):  # for OpenAPI only; `pooling_request` checks each document
    text: str


class RerankBody(PoolingBody):
    query: SkipValidation[str]
    documents: SkipValidation[list[str | RerankDocument]]
    top_n: NonNegativeInt = Field(0, description="0 is all of them.")
    return_documents: bool = True

    def request(self, max_inputs: int) -> PoolingRequest:
        documents: Any = self.documents
        if not isinstance(documents, list):
            raise FieldError("documents", "must be a list of strings, or of objects with only a text")
        _check_count(documents, max_inputs)
        texts = [item["text"] if isinstance(item, dict) and item.keys() == {"text"} else item for item in documents]
        return pooling_request("rerank", texts, self.query, **self._keywords())


def check_token_ids(request: PoolingRequest, tokenizer: Tokenizer) -> None:
    """On OpenAI's route, ids are usually those of OpenAI's tokenizer, which mean other words to any other model.

    So they are taken only between the model's own special tokens, if no text of OpenAI's is likely to have those.
    """
    before, _, after, _ = special_tokens_around(tokenizer, 1)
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


def check_size(request: PoolingRequest, settings: ServerSettings) -> None:
    _check_count(request.inputs, settings.max_inputs, request.per_token and request.task == "embed")


def _check_count(inputs: Sized, maximum: int, per_token: bool = False) -> None:
    if len(inputs) > (limit := min(maximum, MAX_PER_TOKEN_INPUTS) if per_token else maximum):
        kind = " with per_token" if per_token else ""
        raise HttpError(400, f"the request has {len(inputs):,} inputs; the limit{kind} is {limit:,}", "too_many_inputs")


def _inputs(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list) or not value:
        raise FieldError("input", "must be a string, token ids, or a list of one or more of either")
    return [value] if isinstance(value[0], int) else value
