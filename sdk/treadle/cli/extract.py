"""`treadle extract`: a schema-valid object from each file."""

import hashlib
import json
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from itertools import groupby
from pathlib import Path
from typing import Any

from treadle.cli import models
from treadle.cli.console import SOME_FAILED, UsageError, notice
from treadle.cli.inputs import InputFile, inspect, read_schema
from treadle.cli.layouts import JsonLines, Layout, Result, Table
from treadle.cli.output import Output, journal_path
from treadle.cli.progress import Progress
from treadle.grammar import Grammar
from treadle.intake import chat_request
from treadle.llm import LLM
from treadle.reply import Reply
from treadle_types.errors import MediaError, SchemaError, TreadleError

PROMPT = "Extract the values from this document."
# Enough to share the cost of reading the weights, and few enough that results come steadily and a crash loses little.
PICTURES_AT_ONCE, TEXTS_AT_ONCE = 4, 16


def run(args: Namespace) -> int:
    schema = read_schema(args.schema)
    options = {"schema": schema, "thinking": args.thinking, "max_tokens": args.max_tokens}
    prompt = PROMPT if args.prompt is None else args.prompt
    chat_request(prompt, **options)  # this and all else that is cheap to check comes before a model loads
    Grammar.from_schema(schema)
    layout = _layout(args, schema)
    with ExitStack() as stack:
        output = stack.enter_context(closing(_open_output(args, schema, layout))) if args.output else None
        names = _once_each(args.files, args.output, output) if output else args.files
        files = [(name, _inspect(name, args)) for name in names]
        if output:
            files = [(name, f) for name, f in files if not (isinstance(f, InputFile) and output.has(name, f.sha256))]
        kinds = {file.is_picture for _, file in files if isinstance(file, InputFile)}
        needed = sorted({models.model_name(args, pictures) for pictures in kinds})
        loaded = {name: stack.enter_context(models.load(args, name)) for name in needed}
        readers = {pictures: loaded[models.model_name(args, pictures)] for pictures in kinds}

        if output:
            stack.enter_context(output.writing())
        else:
            sys.stdout.write(layout.header)
        progress = stack.enter_context(closing(Progress(len(files))))
        outcomes = _outcomes([file for _, file in files], readers, prompt, options)
        failed = 0
        for (name, file), outcome in zip(files, outcomes, strict=True):
            if isinstance(outcome, SchemaError):
                raise outcome  # every other file would meet it too
            with progress.step():
                result = _result(name, outcome, args.confidence)
                if output:
                    output.write(result, file.sha256 if isinstance(file, InputFile) else "")
                else:
                    print(layout.lines(result), end="", flush=True)
                if isinstance(outcome, TreadleError):
                    failed += 1
                    notice(outcome if name in str(outcome) else f"{name}: {outcome}")
    if earlier := len(names) - len(files):
        notice(f"{len(files) - failed} done, {failed} failed, {earlier} already in {args.output}")
    elif len(files) > 1:
        notice(f"{len(files) - failed} done, {failed} failed")
    return SOME_FAILED if failed else 0


def _layout(args: Namespace, schema: Mapping[str, Any]) -> Layout:
    if args.rows is not None or (args.output and args.output.suffix.lower() == ".csv"):
        return Table(schema, args.rows or "", args.confidence)
    return JsonLines()


def _open_output(args: Namespace, schema: Mapping[str, Any], layout: Layout) -> Output:
    path = args.output.resolve()
    if not journal_path(path).exists() and any(Path(name).resolve() == path for name in (args.schema, *args.files)):
        raise UsageError(f"{args.output} is an input; choose another -o")
    # What the user gave, and not the defaults that stood in, so that an upgrade does not strand a half-done job.
    settings = {
        "schema": hashlib.sha256(json.dumps(schema).encode()).hexdigest(),
        "prompt": args.prompt,
        "model": args.model,
        "revision": getattr(args, "revision", None),
        "quantization": getattr(args, "quantization", None),
        "--rows": args.rows,
        "--confidence": args.confidence,
    }
    return Output(args.output, settings, layout, args.overwrite)


def _once_each(names: list[str], path: Path, output: Output) -> list[str]:
    """Without repeats, and without the output's own files, which `*` matches on a second run."""
    own = {output.key(str(path)), output.key(str(journal_path(path)))}
    first: dict[str, str] = {}
    for name in names:
        first.setdefault(output.key(name), name)
    return [name for key, name in first.items() if key not in own]


def _inspect(name: str, args: Namespace) -> InputFile | MediaError:
    try:
        return inspect(name, args.detail)
    except MediaError as error:
        return MediaError(str(error))  # without the traceback, which holds the file's bytes


def _outcomes(
    files: list[InputFile | MediaError], readers: Mapping[bool, LLM], prompt: str, options: Mapping[str, Any]
) -> Iterator[Reply | TreadleError]:
    def replies() -> Iterator[Reply | TreadleError]:
        readable = (file for file in files if isinstance(file, InputFile))
        for pictures, alike in groupby(readable, lambda file: file.is_picture):
            inputs = [(file.media, prompt) for file in alike]
            at_once = PICTURES_AT_ONCE if pictures else TEXTS_AT_ONCE
            with readers[pictures].map(inputs, progress=False, concurrency=at_once, **options) as stream:
                yield from stream

    answered = replies()
    for file in files:
        yield next(answered) if isinstance(file, InputFile) else file


def _result(name: str, outcome: Reply | TreadleError, confidence: bool) -> Result:
    if isinstance(outcome, TreadleError):
        return Result(file=name, error=str(outcome))
    result = Result(file=name, data=outcome.parsed)
    if confidence:
        result["confidence"] = {pointer: round(value, 4) for pointer, value in outcome.confidence.items()}
    return result
