"""From the body of a completion to a request for each of its prompts."""

from dataclasses import dataclass, replace
from typing import Any

from treadle.intake import text_request
from treadle.intake.sampling import MAX_TOP_LOGPROBS
from treadle.server.api.common.fields import Fields
from treadle.server.api.common.options import OPENAI_HINTS, SAMPLING, read_constraint
from treadle.server.api.common.prompts import encode, tokenizer_of
from treadle.server.registry.metering import ServedCore
from treadle.types.request import Request
from treadle_types.errors import RequestError

MAX_CHOICES = 2048  # of all prompts together
MAX_SCORES = 4_000_000  # of prompt tokens and their alternatives
DEFAULT_MAX_TOKENS = 16  # OpenAI's, on this route alone


@dataclass(frozen=True, slots=True)
class ParsedCompletion:
    requests: list[Request]
    echo: bool
    logprobs: bool
    generates: bool  # False for `max_tokens: 0`: the one token that the engine must give is then left out
    ids_as_tokens: bool

    @property
    def choices_each(self) -> int:
        count: int = self.requests[0].sampling.get("n", 1)
        return count


def read_completion(fields: Fields, core: ServedCore) -> ParsedCompletion:
    """This may tokenize, and so blocks."""
    echo, top, limit = fields.flag("echo"), fields.count("logprobs", 0, MAX_TOP_LOGPROBS), fields.count("max_tokens", 0)
    options = fields.among({*SAMPLING, "response_format"} - {"top_logprobs", "max_completion_tokens"})
    options |= read_constraint(fields) | {"prompt_logprobs": echo and top is not None}
    options["max_tokens"] = max(DEFAULT_MAX_TOKENS if limit is None else limit, 1)
    with_special, ids_as_tokens = fields.flag("add_special_tokens", True), fields.flag("return_tokens_as_token_ids")
    prompts = _prompts(fields)
    fields.only("best_of", options.get("n", 1))
    fields.only("suffix", "")
    fields.inner("prompt_cache_options").only("prewarm", False)
    fields.finish(OPENAI_HINTS)

    first = text_request(prompts[0], **options)
    if len(prompts) * first.sampling.get("n", 1) > MAX_CHOICES:
        raise fields.wrong("prompt", f"and n ask for more choices than the limit of {MAX_CHOICES:,}")
    others = map(text_request, prompts[1:])
    requests = [first, *(replace(first, prompt=it.prompt, prompt_embeddings=it.prompt_embeddings) for it in others)]
    if echo and any(request.prompt_embeddings is not None for request in requests):
        raise fields.wrong("echo", "needs prompts of text or token ids, not of embeddings")
    if not with_special:
        requests = [_tokenized(request, core) for request in requests]
    return ParsedCompletion(requests, echo, top is not None, limit != 0, ids_as_tokens)


def check_scores(asked: ParsedCompletion, echoed_tokens: int) -> None:
    """Every choice repeats its prompt's scores, so a small request could ask for a huge reply."""
    if echoed_tokens * asked.choices_each * (asked.requests[0].sampling.get("logprobs", 0) + 1) > MAX_SCORES:
        raise RequestError(f"echo, logprobs and n ask for more scores than the limit of {MAX_SCORES:,}")


def _prompts(fields: Fields) -> list[Any]:
    prompt = fields.raw("prompt")
    if not isinstance(prompt, str | list) or prompt == []:
        raise fields.wrong("prompt", "must be text, a list of token ids, or a list of either")
    return prompt if isinstance(prompt, list) and isinstance(prompt[0], str | list) else [prompt]


def _tokenized(request: Request, core: ServedCore) -> Request:
    if not isinstance(request.prompt, str):
        return request
    return replace(request, prompt=tuple(encode(tokenizer_of(core), request.prompt, add_special_tokens=False)))
