"""The one table of sampling options. Those for loading a model are in `load_options.py`.

The checks of the SDK and the engine, the command's flags, the server's fields, OpenAPI and the reference all come from
it. A new option needs a line in `Sampling`, a default in the engine's `SamplingParams`, and its use in one file
of the engine's `generation/`:

- `tokens/filters.py`, if it drops tokens by their probabilities;
- `tokens/sampler.py`, if it adds to logits, as a penalty does;
- `choice.py`, if it bans tokens or ends the answer.
"""

import re
import reprlib
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Annotated, Any, Literal, NoReturn, TypeAlias, TypedDict, get_type_hints

from treadle_types.errors import RequestError
from treadle_types.system.settings import max_choices, max_stops

MAX_INT = 2**31 - 1
MAX_TOP_LOGPROBS = 20

PlugIns: TypeAlias = Sequence[str] | Mapping[str, Mapping[str, Any]] | None  # by name, perhaps with arguments

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Option:
    """A row of the table. The range bounds a number, each value of `token_biases`, or the count of `strings`."""

    type: Literal["integer", "number", "boolean", "string", "strings", "token_ids", "token_biases", "plug_ins"]
    description: str
    minimum: float = 0
    maximum: float | Callable[[], int] = MAX_INT  # a function, where the environment may change the limit
    flag: bool = False  # whether `treadle chat` has a flag for it; for numbers only
    off: float | None = None  # of a random draw's option: the value that turns it off; beam search allows no other
    from_checkpoint: bool = False  # whether the key of this name in generation_config.json gives its default
    name: str = ""  # filled in from its key in `Sampling`

    @property
    def range(self) -> tuple[Any, Any]:
        """The minimum and the maximum, both allowed."""
        return self.minimum, self.maximum() if callable(self.maximum) else self.maximum

    def check(self, value: Any) -> Any:
        """Return `value` in plain Python types, or raise a `RequestError` that names the option."""
        name = self.name
        match self.type:
            case "integer":
                return check_int(name, value, *self.range)
            case "number":
                return _check_number(name, value, *self.range)
            case "boolean":
                return value if isinstance(value, bool) else _refuse(name, "true or false", value)
            case "string":
                return _check_string(name, value)
            case "strings":
                if len(_check_list(name, value)) > (limit := self.range[1]):
                    raise RequestError(f"{name} has {len(value)} strings; the limit is {limit}")
                return tuple(_check_string(f"each of {name}", text) for text in value)
            case "token_ids":
                return tuple(check_int(f"each of {name}", token, 0) for token in _check_list(name, value))
            case "token_biases":
                if not isinstance(value, Mapping):
                    raise RequestError(f"{name} must map token ids to numbers")
                tokens = (check_int(f"each key of {name}", token, 0) for token in value)
                biases = (_check_number(f"each value of {name}", bias, *self.range) for bias in value.values())
                return dict(zip(tokens, biases, strict=True))
            case "plug_ins":
                if not isinstance(value, Mapping) or not all(isinstance(each, Mapping) for each in value.values()):
                    raise RequestError(f"{name} must map the names of plug-ins to their arguments")
                return value


_from_checkpoint = partial(Option, from_checkpoint=True)


class Sampling(TypedDict, total=False):
    """The options that decide how tokens are chosen. None leaves an option unset."""

    max_tokens: Annotated[
        int | None, Option("integer", "Most tokens in the answer; by default, the context that is left.", 1, flag=True)
    ]
    max_completion_tokens: Annotated[int | None, Option("integer", "OpenAI's newer name for max_tokens.", 1)]
    min_tokens: Annotated[int | None, Option("integer", "Tokens to generate before the answer may end.")]
    n: Annotated[int | None, Option("integer", "How many answers to generate.", 1, max_choices)]
    temperature: Annotated[
        float | None,
        _from_checkpoint(
            "number", "Higher is more random; 0 always takes the likeliest token.", 0, 100, flag=True, off=0
        ),
    ]
    top_k: Annotated[
        int | None, _from_checkpoint("integer", "Sample among this many likeliest tokens; 0 and -1 are off.", -1, off=0)
    ]
    top_p: Annotated[
        float | None, _from_checkpoint("number", "Sample among the likeliest tokens that add up to this.", 0, 1, off=1)
    ]
    min_p: Annotated[
        float | None, _from_checkpoint("number", "Drop tokens below this share of the top probability.", 0, 1, off=0)
    ]
    typical_p: Annotated[
        float | None,
        _from_checkpoint("number", "Sample among the most typical tokens that add up to this.", 0, 1, off=1),
    ]
    presence_penalty: Annotated[
        float | None, Option("number", "Subtracted from the logit of each token that the answer already has.", -2, 2)
    ]
    frequency_penalty: Annotated[
        float | None, Option("number", "Subtracted from a token's logit for each time that the answer has it.", -2, 2)
    ]
    repetition_penalty: Annotated[
        float | None,
        _from_checkpoint("number", "Above 1, discourages tokens that are in the prompt or the answer.", 0.01, 100),
    ]
    logit_bias: Annotated[
        Mapping[int, float] | Mapping[str, float] | None,
        Option("token_biases", "Added to the logits of these token ids.", -100, 100),
    ]
    bad_words: Annotated[Sequence[str] | None, Option("strings", "Words whose usual tokens are banned.", 0, 4096)]
    seed: Annotated[int | None, Option("integer", "Makes sampling repeatable.", -(2**63), 2**64 - 1)]
    stop: Annotated[
        str | Sequence[str] | None, Option("strings", "Text that ends the answer, and is cut from it.", 0, max_stops)
    ]
    stop_token_ids: Annotated[Sequence[int] | None, Option("token_ids", "Tokens that end the answer.")]
    ignore_eos: Annotated[bool | None, Option("boolean", "Go on past the model's end token.")]
    skip_special_tokens: Annotated[bool | None, Option("boolean", "Leave special tokens out of the text (default).")]
    logprobs: Annotated[
        bool | int | None,
        Option("integer", "Give each token's logprob, and this many alternatives; true is 0.", 0, MAX_TOP_LOGPROBS),
    ]
    top_logprobs: Annotated[
        int | None, Option("integer", "Alternatives to give beside each token's logprob.", 0, MAX_TOP_LOGPROBS)
    ]
    beam_width: Annotated[
        int | None, Option("integer", "Search this many beams in place of sampling; gives the best n.", 1, max_choices)
    ]
    length_penalty: Annotated[
        float | None, Option("number", "A finished beam's logprob is divided by its length to this power.", -10, 10)
    ]
    adapter: Annotated[str | None, Option("string", "A LoRA adapter: a folder, a hub name, or its name on a server.")]
    truncate_prompt_tokens: Annotated[
        int | None, Option("integer", "Keep only this many of the prompt's last tokens; -1 is as many as fit.", -1)
    ]
    logits_processors: Annotated[PlugIns, Option("plug_ins", "Plug-ins that change the logits at each step.")]
    input_processors: Annotated[PlugIns, Option("plug_ins", "Plug-ins that rewrite the prompt's text.")]
    output_processors: Annotated[PlugIns, Option("plug_ins", "Plug-ins that rewrite the answer's text.")]


SAMPLING_OPTIONS: Mapping[str, Option] = {
    name: replace(hint.__metadata__[0], name=name)
    for name, hint in get_type_hints(Sampling, include_extras=True).items()
}
CHECKPOINT_OPTIONS = tuple(name for name, option in SAMPLING_OPTIONS.items() if option.from_checkpoint)


def check_int(name: str, value: Any, minimum: int, maximum: int = MAX_INT) -> int:
    """Return `value` as an `int`, or raise `RequestError` if it is not a whole number in the range."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        _refuse(name, f"a whole number from {minimum} to {maximum}", value)
    return int(value)


def check_bool(name: str, value: Any) -> bool:
    """Return `value`, or raise `RequestError` if it is not a `bool`."""
    if not isinstance(value, bool):
        raise RequestError(f"{name} must be true or false, not {value!r:.60}")
    return value


def _check_number(name: str, value: Any, minimum: float, maximum: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value < minimum or not value <= maximum:  # NaN too
        _refuse(name, f"a number from {minimum} to {maximum}", value)
    return float(value)


def _check_string(name: str, value: Any) -> Any:
    is_valid = isinstance(value, str) and value and not _SURROGATE.search(value)
    return value if is_valid else _refuse(name, "a string of valid Unicode that is not empty", value)


def _check_list(name: str, value: Any) -> Any:
    is_list = isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping)
    return value if is_list else _refuse(name, "a list", value)


def _refuse(name: str, expected: str, value: Any) -> NoReturn:
    raise RequestError(f"{name} must be {expected}, not {reprlib.repr(value):.200}")


def check_keywords(given: Iterable[str], known: Container[str]) -> None:
    """Raises `TypeError` for a keyword that is not known, as Python does for a function with fixed parameters."""
    for name in given:
        if name not in known:
            raise TypeError(f"unexpected keyword argument {name!r}")
