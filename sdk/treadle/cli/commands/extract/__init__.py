"""`treadle extract`: a schema-valid record from each file, page or document."""

import hashlib
import json
import os
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from fcntl import LOCK_NB, LOCK_SH, LOCK_UN, flock
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO, TypeAlias, cast

from treadle.cli.commands.extract.records import FILES_AT_ONCE, FileExtractor, FileOutcome
from treadle.cli.console import SOME_FAILED, notice
from treadle.cli.inputs import InputFile, check_flags, example_item, expand_inputs, find_input, inspect_input
from treadle.cli.output.files import MODEL_FILES, OutputFile
from treadle.cli.output.job import READER_VARIABLE, is_of_a_job, journal_path, labels_path, layout_for
from treadle.cli.output.layouts import FileResult, OutputLayout, TableLayout
from treadle.cli.output.suffixes import check_json_suffix, check_suffix
from treadle.cli.progress import FileProgress
from treadle.cli.schemas import json_schema_of, load_schema
from treadle.cluster.connection import connected, require_ray
from treadle.cluster.sizing import size_replicas
from treadle.cores.loading import default_reader_name
from treadle.extraction.examples.pairs import example_labels
from treadle.extraction.extractor import Extractor
from treadle.flags.errors import UsageError
from treadle.flags.loading import load_options
from treadle.structured.grammar import Grammar
from treadle_engine import local_model_hashes
from treadle_types.errors import MediaError, SchemaError, TreadleError

# Takes a checkpoint's path and a callback for the current file's status, and yields each file's outcome.
RunFiles: TypeAlias = Callable[[Path | None, Callable[[str], object]], Generator[FileOutcome, None, None]]


def run(args: Namespace) -> int:
    given = load_schema(args.schema)
    options = {name: getattr(args, name) for name in ("prompt", "locale", "examples", "max_tokens", "each")}
    options |= {"schema": given, "thinking": args.thinking or None}  # extraction's default is off, where it can be
    Extractor(**options)  # checks the options before a model loads
    schema = json_schema_of(given)
    Grammar.from_schema(schema)
    check_flags(args)
    if args.examples and (args.encoding or args.password):
        options["examples"] = [(example_item(label, args), label.data) for label in example_labels(args.examples)]
    check_suffix(args.output, (".csv", ".xlsx", ".jsonl"))
    if args.ray:
        require_ray("--ray")
    layout, stdout = layout_for(args.output, schema, _layout_flags(args)), sys.stdout
    with ExitStack() as stack:
        output = stack.enter_context(closing(_open_output(args, schema, layout))) if args.output else None
        names = expand_inputs(args.files, _own_file_filter(args), args.password)
        names = _unique_inputs(names, args.output, output) if output else names
        if output and not output.job.from_first_release:  # which took any name
            is_several = output.count_with(names) > 1 or args.each != "file"
            check_json_suffix(args.output, is_several, is_csv=isinstance(layout, TableLayout))
        files = [(name, file) for name in names if (file := _inspect(name, args, output))]
        readable = [file for _, file in files if isinstance(file, InputFile)]
        run_files = stack.enter_context((_on_ray if args.ray and readable else _in_process)(args, readable, options))

        checkpoint = stack.enter_context(output.writing()) if output else None
        if not output:
            stack.enter_context(_marked_in_use(stdout))
            stdout.write(layout.header)
        progress = stack.enter_context(closing(FileProgress(len(files))))
        outcomes = stack.enter_context(closing(run_files(checkpoint, progress.set_status)))
        counts = Counter[str]()
        for name, file in files:
            outcome = next(outcomes) if isinstance(file, InputFile) else file
            if isinstance(outcome, SchemaError):
                raise outcome  # every other file would fail in the same way
            with progress.step():
                results = _file_results(name, outcome)
                if output:
                    results = output.write(results, file.sha256 if isinstance(file, InputFile) else "")
                else:
                    print(*map(layout.lines, results), sep="", end="", file=stdout, flush=True)
                _report(results, layout, counts)
    summary = f"{len(files) - counts['failed']} done, {counts['failed']} failed"
    if skipped := len(names) - len(files):
        summary += f", {skipped} already in {args.output}"
    if args.each != "file":
        notice(f"{summary}; {counts['records']} {'record' if counts['records'] == 1 else 'records'}")
    elif skipped or len(files) > 1:
        notice(summary)
    if counts["flagged"]:
        notice(f"{counts['flagged']} to review")
    return SOME_FAILED if counts["failed"] else 0


def _report(results: list[FileResult], layout: OutputLayout, counts: Counter[str]) -> None:
    """Print what went wrong with one file, and count it and its records."""
    for result in results:
        pages = result.get("pages")
        name = ", ".join(filter(None, (result["file"], result.get("attachment"), pages and f"page {pages}")))
        if error := result.get("error"):
            notice(error if name in error else f"{name}: {error}")
        elif isinstance(layout, TableLayout) and (left_out := ", ".join(layout.left_out(result.get("data")))):
            notice(f"{name}: the schema does not name {left_out}, so the table has no column for it")
        counts["records"] += "data" in result
        counts["flagged"] += bool(result.get("review"))
    counts["failed"] += any("error" in result for result in results)


@contextmanager
def _marked_in_use(stdout: TextIO) -> Iterator[None]:
    """Lock the file that standard output goes to, so that `treadle review` does not replace it during the run."""
    with ExitStack() as stack:
        with suppress(OSError):  # it need not be a file
            flock(stdout, LOCK_SH | LOCK_NB)
            stack.callback(flock, stdout, LOCK_UN)
        yield


def _layout_flags(args: Namespace) -> dict[str, Any]:
    return {"--rows": args.rows, "--confidence": args.confidence, "--each": None if args.each == "file" else args.each}


def _open_output(args: Namespace, schema: Mapping[str, Any], layout: OutputLayout) -> OutputFile:
    """Open `-o` with the settings that decide its rows. An earlier run's must be the same."""
    path = args.output.resolve()
    if not journal_path(path).exists() and any(Path(name).resolve() == path for name in (args.schema, *args.files)):
        raise UsageError(f"{args.output} is an input; choose another -o")
    # Values as given, without defaults filled in, so that a job still resumes after an upgrade changes a default.
    settings = {
        "schema": hashlib.sha256(json.dumps(schema).encode()).hexdigest(),
        "prompt": args.prompt,
        "model": args.model,
        MODEL_FILES: None if "base_url" in args else local_model_hashes(args.model),
        "revision": getattr(args, "revision", None),
        "quantization": getattr(args, "quantization", None),
        **_layout_flags(args),
        "transcriber": getattr(args, "transcriber", None),
        "--reader": getattr(args, "reader", None),
        READER_VARIABLE: None if "reader" in args else default_reader_name(),
        "--examples": args.examples and _examples_digests(args.examples),
        "--thinking": "on" if args.thinking is True else args.thinking or None,
        "--chat-template": _file_digest(args.chat_template) if "chat_template" in args else None,
        "--chat-format": getattr(args, "format", None),
        "--base-url": getattr(args, "base_url", "").rstrip("/") or None,
    }
    flags = ("pages", "fps", "frames", "channels", "language", "locale", "encoding")
    settings |= {f"--{flag}": getattr(args, flag) for flag in flags}
    for name in ("detail", "media_tokens", "max_tokens", "max_context", "dtype", "kv_dtype", "fallback"):
        value = getattr(args, name, None)
        settings[f"--{name.replace('_', '-')}"] = None if value == "auto" else value
    return OutputFile(args.output, settings, schema, layout, args.overwrite)


def _file_digest(path: Path) -> str:
    """Hash a file's content. Anything else, such as a chat template's name, is returned as it is."""
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else str(path)


def _examples_digests(labels: Path) -> list[str]:
    return [_file_digest(path) for path in (labels, *(label.file for label in example_labels(labels)))]


def _unique_inputs(names: list[str], path: Path, output: OutputFile) -> list[str]:
    """Drop repeated names, and the output's own files, which `*` matches on a second run."""
    output_keys = {output.job.key(str(path)), output.job.key(str(journal_path(path)))}
    first: dict[str, str] = {}
    for name in names:
        first.setdefault(output.job.key(name), name)
    return [name for key, name in first.items() if key not in output_keys]


def _own_file_filter(args: Namespace) -> Callable[[str], bool]:
    """Build a test for the command's own files, such as the schema and the outputs, which a folder may hold too."""
    own_files = []
    outputs: tuple[Path, ...] = ()
    if args.output:  # with the labels that `treadle review` saves beside it
        outputs = args.output, journal_path(args.output), labels_path(args.output)
    for file in (args.schema, args.examples or args.schema, 1, 2, *outputs):
        with suppress(OSError):
            own_files.append(os.stat(file))  # noqa: PTH116 (it takes descriptors too)

    def is_own(name: str) -> bool:
        with suppress(OSError, ValueError):
            found = Path(name).stat()
            return any(os.path.samestat(found, status) for status in own_files) or is_of_a_job(Path(name))
        return False

    return is_own


def _inspect(name: str, args: Namespace, output: OutputFile | None) -> InputFile | MediaError | None:
    """Open and check one input. Returns None if the output already has its result."""
    try:
        content = find_input(name, args.password)
        return None if output and output.has(name, lambda: content.digest) else inspect_input(name, content, args)
    except MediaError as error:
        return MediaError(str(error))  # without the traceback, which holds the file's bytes


@contextmanager
def _in_process(args: Namespace, files: list[InputFile], options: Mapping[str, Any]) -> Iterator[RunFiles]:
    if not files:
        yield lambda checkpoint, on_status: (outcome for outcome in list[FileOutcome]())
        return
    with closing(FileExtractor(args, files[0].media, any(file.has_sound for file in files), options)) as extractor:
        yield partial(extractor, [file.media for file in files])


@contextmanager
def _on_ray(args: Namespace, files: list[InputFile], options: Mapping[str, Any]) -> Iterator[RunFiles]:
    with redirect_stdout(sys.stderr), connected("--ray") as is_local:  # Ray prints to standard output
        from treadle.cluster.files import read_files

        start = partial(FileExtractor, args, has_sound=any(file.has_sound for file in files), options=options)
        sizing = size_replicas(
            load_options(args), args.replicas, args.replica_cpus, args.replica_gpus, must_fit=is_local
        )
        with closing(read_files([file.media for file in files], start, sizing, FILES_AT_ONCE)) as outcomes:
            first = next(outcomes)  # a model that does not load must leave an earlier run's output alone
            yield lambda checkpoint, on_status: (outcome for outcome in chain([first], outcomes))


def _file_results(name: str, outcome: FileOutcome) -> list[FileResult]:
    if isinstance(outcome, TreadleError):
        return [FileResult(file=name, error=str(outcome))]
    return [cast(FileResult, {"file": name, **line}) for line in outcome]
