"""What goes through `core.submit` to a pooling model, and what comes back. Both are plain data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from treadle.intake.messages import check_text
from treadle.types.options import Text
from treadle_types.errors import RequestError
from treadle_types.options import check_bool, check_int

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

TaskName: TypeAlias = Literal["embed", "classify", "rerank"]

TASKS = ("embed", "classify", "rerank")
MAX_LABELLED_CHARACTERS = 1_000_000  # in one text, whose tokens and offsets are all held at once
_TASKS_OF_OPTION = {
    **dict.fromkeys(("truncate", "normalize", "priority"), TASKS),
    **dict.fromkeys(("dimensions", "prompt_name", "prompt"), ("embed",)),
    "per_token": ("embed", "classify"),
    "step_marker": ("classify",),
}


@dataclass(frozen=True, slots=True)
class PoolingRequest:
    """`pooling_request(**asdict(request))` makes it again, checked, even after a trip through JSON."""

    task: TaskName
    inputs: Sequence[Text]
    query: str | None = None
    truncate: bool | int = False
    normalize: bool | None = None
    priority: int = 0
    dimensions: int | None = None
    prompt_name: str | None = None
    prompt: str | None = None
    per_token: bool = False
    step_marker: str | None = None


@dataclass(frozen=True, slots=True)
class TextSpan:
    """A labelled part of a text, from `classify(per_token=True)`.

    Attributes:
        label: Its kind, such as "PER", without a prefix such as "B-".
        score: The mean of its words' scores.
        text: The characters from `start` to `end`, exactly as they were given.
        start: The index of its first character.
        end: The index after its last character.
    """

    label: str
    score: float
    text: str
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Pooled:
    """The one item of a pooling job: a row for each input, token or step; or a token classifier's spans."""

    values: bytes  # little-endian float32
    width: int
    tokens: Sequence[int]  # how many each input had
    labels: Sequence[str] = ()  # a classifier's, one for each column
    steps: Sequence[int] = ()  # with `step_marker`, how many rows each input has
    spans: Sequence[Sequence[TextSpan]] = ()  # of each input

    @property
    def array(self) -> NDArray[np.float32]:
        import numpy as np

        return np.frombuffer(self.values, "<f4").astype(np.float32).reshape(-1, self.width)


def pooling_request(task: TaskName, inputs: Any, query: Any = None, **options: Any) -> PoolingRequest:
    """Check a call's arguments. Raises `RequestError`, or `TypeError` for a keyword that the task does not take."""
    if task not in TASKS:
        raise RequestError(f"task must be 'embed', 'classify' or 'rerank', not {task!r:.60}")
    given = {name: _option(name, value) for name, value in options.items() if _is_set(task, name, value)}
    if "prompt" in given and "prompt_name" in given:
        raise RequestError("prompt and prompt_name cannot be combined; give one")
    subject = "documents" if task == "rerank" else "texts"
    if isinstance(inputs, str | bytes | Mapping | Set) or not isinstance(inputs, Iterable):
        raise RequestError(f"{subject} must be a list of strings, not {type(inputs).__name__}")
    if task == "rerank":
        documents = tuple(check_text(text, f"document {i}") for i, text in enumerate(inputs))
        return PoolingRequest(task, documents, check_text(query, "query"), **given)
    for other in ("per_token", "truncate"):
        if "step_marker" in given and other in given:
            raise RequestError(f"step_marker and {other} cannot be combined; give one")
    check = _labelled_input if task == "classify" and "per_token" in given else partial(_input, task)
    return PoolingRequest(task, tuple(check(item, f"input {i}") for i, item in enumerate(inputs)), **given)


def _is_set(task: TaskName, name: str, value: Any) -> bool:
    unset = value is None or (value is False and name in ("truncate", "per_token"))
    if name not in _TASKS_OF_OPTION or not (unset or task in _TASKS_OF_OPTION[name]):
        raise TypeError(f"unexpected keyword argument {name!r}")
    return not unset


def _option(name: str, value: Any) -> Any:
    if name in ("prompt", "prompt_name", "step_marker"):
        return check_text(value, name)
    if name == "priority":
        return check_int(name, value, -(2**31))
    if name == "dimensions" or (name == "truncate" and value is not True):
        return check_int(name, value, 1)
    return check_bool(name, value)


def _labelled_input(item: Any, name: str) -> Text:
    if not isinstance(item, str):
        raise RequestError(f"{name} must be a string, since per_token gives places in it, not {item!r:.60}")
    if len(item) > MAX_LABELLED_CHARACTERS:
        raise RequestError(f"{name} has {len(item):,} characters; per_token takes {MAX_LABELLED_CHARACTERS:,}")
    return check_text(item, name)


def _input(task: TaskName, item: Any, name: str) -> Text:
    if isinstance(item, str):
        return check_text(item, name)
    item = item.tolist() if hasattr(item, "tolist") else item
    if isinstance(item, list | tuple) and item:
        kinds = set(map(type, item))
        if bool not in kinds and all(issubclass(kind, Integral) for kind in kinds):
            return tuple(map(int, item))
        if task == "classify" and len(item) == 2 and all(issubclass(kind, str) for kind in kinds):
            return check_text(item[0], name), check_text(item[1], name)
    pair = ", a pair of strings" if task == "classify" else ""
    raise RequestError(f"{name} must be a string{pair} or a list of token ids, not {item!r:.60}")
