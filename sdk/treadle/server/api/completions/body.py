"""The body of a completion."""

from typing import Any

from pydantic import Field, SkipValidation

from treadle.server.api.common.body import FieldError, NonNegativeInt, only
from treadle.server.api.common.generation import (
    OPENAI_HINTS,
    GenerationBody,
    NoPrewarm,
    ResponseFormat,
    StreamOptions,
    sampling_field,
)
from treadle_types.options import MAX_TOP_LOGPROBS


class CompletionBody(GenerationBody):
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = None
    n: Any = sampling_field("n")
    stop: Any = sampling_field("stop")
    max_tokens: NonNegativeInt = Field(16, description="0 only scores the prompt.")  # OpenAI's default on this route
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    add_special_tokens: bool = True
    return_tokens_as_token_ids: bool = False
    best_of: SkipValidation[int | None] = Field(None, description="Accepted only if it equals n.")
    suffix: Any = only("")
    prompt_cache_options: NoPrewarm | None = None

    ignored = OPENAI_HINTS

    @property
    def with_logprobs(self) -> bool:
        return self.logprobs is not None

    def prompts(self) -> list[Any]:
        """`prompt` as a list of prompts, each of which `treadle.intake` checks."""
        prompt = self.prompt
        if not isinstance(prompt, str | list) or prompt == []:
            raise FieldError("prompt", "must be text, a list of token ids, or a list of either")
        return prompt if isinstance(prompt, list) and isinstance(prompt[0], str | list) else [prompt]
