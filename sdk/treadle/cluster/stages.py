"""Stages for Ray Data. Each keeps a dataset's rows and columns, and adds `data`, which is JSON, and `error`."""

import json
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from os import PathLike
from typing import Any, TypeAlias

import pyarrow
from ray.data import ActorPoolStrategy, Dataset

from treadle.cluster.shares import Share, share
from treadle.cores.loading import check_options
from treadle.cores.speech import speech_request
from treadle.intake import chat_request
from treadle.llm import LLM
from treadle.types.options import LoadOptions
from treadle_types.errors import MediaError, RequestError, ServerError, TreadleError
from treadle_types.media import Audio, Media

ROWS_AT_ONCE = 64
RECORDINGS_AT_ONCE = 8
MOST_DEATHS = 5  # of workers, over the same rows; Ray would go on for ever with rows that kill each one
_NOT_IN_A_ROW = {"n": 1, "tools": [], "logprobs": False, "top_logprobs": 0}

Work: TypeAlias = Callable[[LLM, list[dict[str, Any]]], Iterable[str | TreadleError]]


def extract(
    dataset: Dataset,
    model: str | PathLike[str],
    *,
    schema: Any,
    media: str | None = None,
    text: str | None = None,
    prompt: str = "Extract the values from this document.",
    retries: int = 1,
    **options: Any,
) -> Dataset:
    """An object from each row. `media` names a column of bytes, paths or URLs, and `text` a column of text.

    `replicas`, `cpus` and `gpus` size the workers. Other keywords are those of `LLM` and of `chat`.
    """
    if not (media or text):
        raise RequestError("name the column to read, as media= or text=")
    stage, asking = _staged(dataset, model, options)
    for name, unused in _NOT_IN_A_ROW.items():
        if asking.get(name) not in (None, unused):
            raise RequestError(f"{name} does not apply to a dataset, whose rows each hold one object and no more")
    chat_request(prompt, schema=schema, **asking)

    def parts(row: dict[str, Any]) -> list[Any]:
        return [*([Media(row[media])] if media else []), *([row[text]] if text else []), prompt]

    def work(llm: LLM, rows: list[dict[str, Any]]) -> Iterable[str | TreadleError]:
        replies = llm.map(map(parts, rows), schema=schema, retries=retries, **asking)
        return [reply if isinstance(reply, TreadleError) else reply.text for reply in replies]

    return stage([column for column in (media, text) if column], work)


def transcribe(dataset: Dataset, model: str | PathLike[str], *, media: str, **options: Any) -> Dataset:
    """A transcript of each row, as `Transcript.to_dict` gives it. `media` names a column of bytes, paths or URLs.

    `replicas`, `cpus` and `gpus` size the workers. Other keywords are those of `LLM` and of `transcribe`.
    """
    stage, asking = _staged(dataset, model, options)
    speech_request(b"", **asking)

    def hear(llm: LLM, row: dict[str, Any]) -> str | TreadleError:
        try:
            return json.dumps(llm.transcribe(Audio(row[media]), **asking).to_dict())
        except (MediaError, RequestError, ServerError) as error:
            return error

    def work(llm: LLM, rows: list[dict[str, Any]]) -> Iterable[str | TreadleError]:
        with ThreadPoolExecutor(RECORDINGS_AT_ONCE) as threads:
            return list(threads.map(partial(hear, llm), rows))

    return stage([media], work)


def pool(each: Share) -> dict[str, Any]:
    """The keywords that have Ray Data keep these workers, and run again the rows of one that dies."""
    return {"compute": ActorPoolStrategy(size=each.replicas), "max_task_retries": MOST_DEATHS, **each.resources}


def _staged(
    dataset: Dataset, model: str | PathLike[str], options: dict[str, Any]
) -> tuple[Callable[[list[str], Work], Dataset], dict[str, Any]]:
    """What adds the stage, and the keywords that are left for each call."""
    sizes = [options.pop(name, None) for name in ("replicas", "cpus", "gpus")]
    loading = {name: options.pop(name) for name in LoadOptions.__annotations__ if name in options}
    check_options(loading)

    def stage(columns: list[str], work: Work) -> Dataset:
        each = share(loading, *sizes, spare=1)  # for the tasks that read and write the dataset
        given = (model, loading, each, columns, work)
        return dataset.map_batches(
            StageModel, batch_size=ROWS_AT_ONCE, batch_format="pyarrow", fn_constructor_args=given, **pool(each)
        )

    return stage, options


class StageModel:
    def __init__(self, model: str, loading: Mapping[str, Any], each: Share, columns: list[str], work: Work) -> None:
        each.take()
        self._llm, self._columns, self._work = LLM(model, **loading), columns, work

    def __call__(self, table: pyarrow.Table) -> pyarrow.Table:
        if missing := set(self._columns) - set(table.column_names):
            raise RequestError(f"the dataset has no column {min(missing)!r}; it has {', '.join(table.column_names)}")
        if taken := {"data", "error"} & set(table.column_names):
            raise RequestError(f"the dataset already has a column {min(taken)!r}; rename it")
        outcomes = list(self._work(self._llm, table.select(self._columns).to_pylist()))
        data = [outcome if isinstance(outcome, str) else None for outcome in outcomes]
        errors = [None if isinstance(outcome, str) else str(outcome) for outcome in outcomes]
        table = table.append_column("data", pyarrow.array(data, pyarrow.large_string()))
        return table.append_column("error", pyarrow.array(errors, pyarrow.string()))
