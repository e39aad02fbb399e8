"""`treadle extract --ray`: sends this machine's files to Ray's workers, and collects the results in order."""

import contextlib
import logging
import math
import pickle
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import ray
from ray.data import DataContext, TaskPoolStrategy
from ray.exceptions import RayError

from treadle.cluster.sizing import ReplicaSizing
from treadle.cluster.stages import actor_pool_options
from treadle.types.media import fetched
from treadle_multimodal import MediaPolicy, locate_item
from treadle_types.errors import MediaError, ServerError, TreadleError
from treadle_types.media import Media

READER_TASKS = 2  # tasks that read files on this machine

Extract: TypeAlias = Callable[[Sequence[Media]], Generator[Any, None, None]]  # yields a result for each file


def read_files(
    files: Sequence[Media], start: Callable[[Media], Extract], sizing: ReplicaSizing, batch_size: int
) -> Generator[Any, None, None]:
    """Yield each file's result in order. A worker calls `start` once, with its first file, to load its model.

    A row of the dataset is up to `batch_size` files, pickled. It is sent as one, and run again if its worker dies.
    """
    context = DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)

    size = min(batch_size, math.ceil(len(files) / sizing.replicas))
    rows = [{"files": pickle.dumps(files[first : first + size])} for first in range(0, len(files), size)]
    this_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    results = (
        ray.data.from_items(rows, override_num_blocks=len(rows))
        .map(
            _load_files,
            fn_args=[Path.cwd()],
            compute=TaskPoolStrategy(READER_TASKS),
            num_cpus=0,
            label_selector=this_node,
        )
        .map(
            FileWorker,
            fn_constructor_args=[start, sizing],
            **actor_pool_options(replace(sizing, replicas=min(sizing.replicas, len(rows)))),
        )
    )
    try:
        for batch in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for outcomes in map(pickle.loads, batch["outcomes"].to_pylist()):
                if isinstance(outcomes, TreadleError):
                    raise outcomes
                yield from outcomes
    except RayError as error:
        raise ServerError(f"Ray could not finish the job: {str(error).strip().splitlines()[-1]}") from error


def _load_files(row: dict[str, Any], folder: Path) -> dict[str, Any]:
    with contextlib.chdir(folder):
        return {"files": pickle.dumps([_with_bytes(file) for file in pickle.loads(row["files"])])}


def _with_bytes(file: Media) -> Media | MediaError:
    try:
        content = locate_item(file)
        if content.path and content.size > MediaPolicy().max_bytes:  # a long recording, which is read in place
            return replace(file, source=content.path.absolute())
        return fetched(file)
    except MediaError as error:
        return error


class FileWorker:
    """A Ray Data worker that answers each row of files."""

    def __init__(self, start: Callable[[Media], Extract], sizing: ReplicaSizing) -> None:
        sizing.limit_threads()
        self._start = start
        self._extractor: Extract | None = None

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        files = pickle.loads(row["files"])
        if not (readable := [file for file in files if isinstance(file, Media)]):
            return {"outcomes": pickle.dumps(files)}
        try:
            self._extractor = self._extractor or self._start(readable[0])
        except TreadleError as error:  # Ray would wrap it in a traceback
            return {"outcomes": pickle.dumps(error)}
        with contextlib.closing(self._extractor(readable)) as results:
            return {"outcomes": pickle.dumps([next(results) if isinstance(file, Media) else file for file in files])}
