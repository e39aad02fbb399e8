"""From the body of a completion to a request for each of its prompts."""

from dataclasses import replace

from treadle.intake import text_request
from treadle.server.api.common.body import FieldError
from treadle.server.api.common.prompts import encode, tokenizer_of
from treadle.server.api.completions.body import CompletionBody
from treadle.server.registry.metering import ServedCore
from treadle.types.request import Request
from treadle_types.errors import RequestError

MAX_CHOICES = 2048  # of all prompts together
MAX_SCORES = 4_000_000  # of prompt tokens and their alternatives


def read_completion(body: CompletionBody, core: ServedCore) -> list[Request]:
    """A request for each prompt. This may tokenize, and so blocks."""
    options = body.keywords() | body.pick(["response_format"])
    options |= {"prompt_logprobs": body.echo and body.with_logprobs, "max_tokens": max(body.max_tokens, 1)}
    prompts = body.prompts()
    if body.best_of not in (None, options.get("n", 1)):
        raise FieldError.unsupported("best_of")

    first = text_request(prompts[0], **options)
    if len(prompts) * first.sampling.get("n", 1) > MAX_CHOICES:
        raise FieldError("prompt", f"and n ask for more choices than the limit of {MAX_CHOICES:,}")
    others = map(text_request, prompts[1:])
    requests = [first]
    requests += [replace(first, prompt=other.prompt, prompt_embeddings=other.prompt_embeddings) for other in others]
    if body.echo and any(request.prompt_embeddings is not None for request in requests):
        raise FieldError("echo", "needs prompts of text or token ids, not of embeddings")
    return requests if body.add_special_tokens else [_tokenized(request, core) for request in requests]


def check_scores(request: Request, echoed_tokens: int) -> None:
    """Limit the reply's size: every choice repeats its prompt's logprobs, so a small request could ask for many."""
    if echoed_tokens * request.sampling.get("n", 1) * (request.sampling.get("logprobs", 0) + 1) > MAX_SCORES:
        raise RequestError(f"echo, logprobs and n ask for more scores than the limit of {MAX_SCORES:,}")


def _tokenized(request: Request, core: ServedCore) -> Request:
    if not isinstance(request.prompt, str):
        return request
    return replace(request, prompt=tuple(encode(tokenizer_of(core), request.prompt, add_special_tokens=False)))
