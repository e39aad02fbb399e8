"""Stages for Ray Data. Each keeps a dataset's rows and columns, and adds `data`, which is JSON, and `error`."""

import json
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from os import PathLike
from typing import Any, TypeAlias

import pyarrow
from ray.data import ActorPoolStrategy, Dataset

from treadle.cluster.sizing import ReplicaSizing, size_replicas
from treadle.cores.loading import check_options
from treadle.cores.speech import speech_request
from treadle.intake import chat_request
from treadle.llm import LLM
from treadle.types.options import LoadOptions
from treadle_types.errors import MediaError, RequestError, ServerError, TreadleError
from treadle_types.media import Audio, Media

ROWS_AT_ONCE = 64
RECORDINGS_AT_ONCE = 8
MAX_TASK_RETRIES = 5  # by default, Ray retries for ever rows that kill their worker
_UNSUPPORTED_OPTIONS = {"n": 1, "tools": [], "logprobs": False, "top_logprobs": 0}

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
    """Extract an object from each row of a dataset.

    Args:
        dataset: A Ray dataset.
        model: A hub name or a folder.
        schema: A JSON Schema or a Python type, as for `LLM.chat`.
        media: The name of a column of bytes, paths or URLs.
        text: The name of a column of text. Give `media`, `text` or both.
        prompt: The instruction that follows each row's content.
        retries: How many more times to ask after an invalid answer.
        **options: `replicas`, `cpus` and `gpus` size the workers. Other keywords are those of `LLM` and of `chat`.

    Returns:
        The dataset with two more columns: `data`, as JSON text, and `error`. One of them is null in each row.

    Raises:
        RequestError: An option is wrong.
    """
    if not (media or text):
        raise RequestError("name the column to read, as media= or text=")
    stage, call_options = _prepare_stage(dataset, model, options)
    for name, default in _UNSUPPORTED_OPTIONS.items():
        if call_options.get(name) not in (None, default):
            raise RequestError(f"{name} does not apply to a dataset, whose rows each hold one object and no more")
    chat_request(prompt, schema=schema, **call_options)

    def parts(row: dict[str, Any]) -> list[Any]:
        return [*([Media(row[media])] if media else []), *([row[text]] if text else []), prompt]

    def work(llm: LLM, rows: list[dict[str, Any]]) -> Iterable[str | TreadleError]:
        replies = llm.map(map(parts, rows), schema=schema, retries=retries, **call_options)
        return [reply if isinstance(reply, TreadleError) else reply.text for reply in replies]

    return stage([column for column in (media, text) if column], work)


def transcribe(dataset: Dataset, model: str | PathLike[str], *, media: str, **options: Any) -> Dataset:
    """Transcribe each row of a dataset, in the form of `Transcript.to_dict`.

    Args:
        dataset: A Ray dataset.
        model: A speech model's hub name or folder.
        media: The name of a column of bytes, paths or URLs.
        **options: `replicas`, `cpus` and `gpus` size the workers. Other keywords are those of `LLM` and `transcribe`.

    Returns:
        The dataset with two more columns: `data`, as JSON text, and `error`. One of them is null in each row.

    Raises:
        RequestError: An option is wrong.
    """
    stage, call_options = _prepare_stage(dataset, model, options)
    speech_request(b"", **call_options)

    def transcribe_row(llm: LLM, row: dict[str, Any]) -> str | TreadleError:
        try:
            return json.dumps(llm.transcribe(Audio(row[media]), **call_options).to_dict())
        except (MediaError, RequestError, ServerError) as error:
            return error

    def work(llm: LLM, rows: list[dict[str, Any]]) -> Iterable[str | TreadleError]:
        with ThreadPoolExecutor(RECORDINGS_AT_ONCE) as threads:
            return list(threads.map(partial(transcribe_row, llm), rows))

    return stage([media], work)


def actor_pool_options(sizing: ReplicaSizing) -> dict[str, Any]:
    """Ray Data's keywords for a fixed pool of workers, which reruns the rows of one that dies."""
    return {
        "compute": ActorPoolStrategy(size=sizing.replicas),
        "max_task_retries": MAX_TASK_RETRIES,
        **sizing.resources,
    }


def _prepare_stage(
    dataset: Dataset, model: str | PathLike[str], options: dict[str, Any]
) -> tuple[Callable[[list[str], Work], Dataset], dict[str, Any]]:
    """Split the options. Returns a function that adds the stage, and the keywords for each call to the model."""
    sizes = [options.pop(name, None) for name in ("replicas", "cpus", "gpus")]
    load_options = {name: options.pop(name) for name in LoadOptions.__annotations__ if name in options}
    check_options(load_options)

    def stage(columns: list[str], work: Work) -> Dataset:
        sizing = size_replicas(load_options, *sizes, spare=1)  # for the tasks that read and write the dataset
        arguments = (model, load_options, sizing, columns, work)
        return dataset.map_batches(
            StageModel,
            batch_size=ROWS_AT_ONCE,
            batch_format="pyarrow",
            fn_constructor_args=arguments,
            **actor_pool_options(sizing),
        )

    return stage, options


class StageModel:
    """A Ray Data worker that loads the model once, and adds `data` and `error` to each batch of rows."""

    def __init__(
        self, model: str, load_options: Mapping[str, Any], sizing: ReplicaSizing, columns: list[str], work: Work
    ) -> None:
        sizing.limit_threads()
        self._llm, self._columns, self._work = LLM(model, **load_options), columns, work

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
