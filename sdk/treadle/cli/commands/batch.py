"""`treadle batch`: each row of a file goes through the server's own routes, with no socket."""

import asyncio
import hashlib
import json
import os
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing
from typing import BinaryIO

from treadle.cli.console import SOME_FAILED, notice
from treadle.cli.output.batch import ID_PREFIX, BatchOutput, ResultIds
from treadle.cli.output.suffixes import check_json_suffix, check_suffix
from treadle.cli.progress import FileProgress
from treadle.cores.default_models import TEXT_MODEL
from treadle.flags.errors import UsageError
from treadle.flags.loading import load_options
from treadle.server.api.batches import rows
from treadle.server.api.batches.rows import BatchRow, RowLocation
from treadle.server.app import create_app
from treadle.server.calls import Service
from treadle.server.registry.catalog import catalog
from treadle.server.registry.models import ModelRegistry
from treadle.server.settings import ServerSettings
from treadle.server.store.database import Database
from treadle_multimodal import MediaPolicy
from treadle_types.errors import ModelError

SETTINGS = ServerSettings(media=MediaPolicy())  # the rows are the user's own, and may name local files


def run(args: Namespace) -> int:
    check_suffix(args.output, [".jsonl"])
    with args.input.open("rb") as source:
        if not source.seekable():
            raise UsageError(f"{args.input} is not a regular file")
        if args.output.exists() and args.output.samefile(args.input):
            raise UsageError(f"{args.output} is the input; choose another -o")
        lines = list(rows.scan(source, SETTINGS))
        if lines and all(line.fault for line in lines):
            raise UsageError(f"{args.input} has no request in OpenAI's batch format; {_describe_fault(lines[0])}")
        if args.overwrite or not args.output.exists():  # a job that has begun may go on under its name
            check_json_suffix(args.output, len(lines) > 1)
        expected = [_result_ids(source, line, args) for line in lines]
        with closing(BatchOutput(args.output, expected, args.overwrite)) as results:
            pending = {index: line for index, line in enumerate(lines) if index not in results.done}
            models = _load_models(args, [line for line in pending.values() if not line.fault])
            results.begin()
            failed = asyncio.run(_run_rows(source, pending, results, models, args))
    earlier = f", {len(lines) - len(pending)} already in {args.output}" if len(pending) < len(lines) else ""
    notice(f"{len(pending) - failed} done, {failed} failed{earlier}")
    return SOME_FAILED if failed else 0


async def _run_rows(
    source: BinaryIO, pending: dict[int, RowLocation], results: BatchOutput, models: ModelRegistry, args: Namespace
) -> int:
    """Send the pending rows, `--concurrency` at a time, and return how many failed."""
    app = create_app(Service(SETTINGS, models, Database(SETTINGS.data_folder)))
    waiting, failures = iter(pending.items()), []

    async def work(progress: FileProgress) -> None:
        for index, line in waiting:
            if line.fault:
                result = rows.failure(line.custom_id, line.fault.code, _describe_fault(line))
            else:
                result = await rows.send(app, _read_row(source, line), _model_name(line, args))
            with progress.step():
                results.add(index, result)
                if error := result["error"]:
                    failures.append(index)
                    notice(error["message"] if line.fault else f"{line.custom_id}: {error['message']}")

    try:
        with closing(FileProgress(len(pending), "row")) as progress:
            await asyncio.gather(*(work(progress) for _ in range(min(args.concurrency, len(pending)))))
    finally:
        await models.close()
    return len(failures)


def _load_models(args: Namespace, lines: Sequence[RowLocation]) -> ModelRegistry:
    """Load the rows' models. If one is not found, only its rows fail, unless none is found."""
    names = dict.fromkeys(filter(None, (_model_name(line, args) for line in lines)))
    defaulted = args.model is None and all(line.model is None for line in lines)
    options = load_options(args, default_model=bool(names) and defaulted)
    found, errors = list[str](), list[ModelError]()
    for name in names:
        try:
            found += catalog([name], options, SETTINGS)
        except ModelError as error:
            errors.append(error)
    if errors and not found:
        raise errors[0] if args.model else ModelError(f"{errors[0]}; -m names a model to use in place of the rows' own")
    for missing in errors:
        notice(missing)
    models = ModelRegistry(catalog(found, options, SETTINGS), SETTINGS)
    models.preload()
    return models


def _model_name(line: RowLocation, args: Namespace) -> str | None:
    if line.model is None and rows.ENDPOINTS[line.url] == "chat":
        return str(args.model or TEXT_MODEL)
    return args.model or line.model


def _read_row(source: BinaryIO, line: RowLocation) -> BatchRow:
    return rows.read_row(os.pread(source.fileno(), line.size, line.start), SETTINGS)


def _result_ids(source: BinaryIO, line: RowLocation, args: Namespace) -> ResultIds:
    """The ids of a row's result. `id` is a digest of the request, so that a rerun sees a changed row."""
    identity: list[object] = [line.number]
    if not line.fault:
        row = _read_row(source, line)
        loading = [getattr(args, name, None) for name in ("revision", "quantization")]
        identity = [row.custom_id, row.url, args.model or line.model, {**row.body, "model": None}, loading]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return ResultIds(None if line.fault else line.custom_id, ID_PREFIX + digest[:24])


def _describe_fault(line: RowLocation) -> str:
    return f"line {line.number}: {line.fault}"
