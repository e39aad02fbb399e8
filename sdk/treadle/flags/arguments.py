"""The command's arguments and flags. This module imports nothing heavy, so that help and usage errors are instant."""

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from treadle.cores.default_models import SPEECH_MODEL
from treadle.flags import environment
from treadle.flags.errors import UsageError
from treadle_types.load_options import LOAD_OPTIONS, LoadOption
from treadle_types.options import MAX_INT, SAMPLING_OPTIONS, Option

BENCH_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCTOR_OPTIONS = (  # those that choose the device, or the cases of its self-check
    *("device", "backend", "dtype", "kv_dtype", "quantization", "revision", "speculation"),
    *("step_tokens", "max_sequences", "tensor_parallel", "expert_parallel"),
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # an abbreviation would break when a flag is added

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def build_parsers() -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    """The command's parser, and each subcommand's by its name."""
    parser = _Parser(prog="treadle", description="Schema-valid objects and tool calls from open models.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary, add_arguments in (
        ("extract", "read files into JSON that follows a schema", _extract),
        ("read", "print a document's text as a model is shown it", _read),
        ("eval", "measure the accuracy of extracted records against labels", _eval),
        ("review", "check and correct extracted records in a browser", _review),
        ("chat", "stream one answer, or hold a conversation", _chat),
        ("transcribe", "turn recordings into text or subtitles", _transcribe),
        ("serve", "serve models over OpenAI's and Anthropic's APIs", _serve),
        ("batch", "run a file of requests in OpenAI's batch format", _batch),
        ("models", "list the models on disk, download one or remove one", _models),
        ("bench", "measure a model's speed beside this machine's limits", _bench),
        ("doctor", "show what was found on this machine, and what was chosen", _doctor),
    ):
        add_arguments(commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."))
    return parser, commands.choices


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The checked arguments of a command line. Raises `UsageError`."""
    parser, commands = build_parsers()
    args = parser.parse_args(argv)
    if args.version:
        from treadle_types.system.packages import installed_version

        print("treadle", installed_version("treadle"))
        parser.exit()
    if not args.command:
        parser.error(f"give a command: {', '.join(commands)}")
    if args.command == "serve":
        environment.fill(commands["serve"], args, sys.argv[1:] if argv is None else argv)
        if not args.models:
            commands["serve"].error("give at least one MODEL")
    if args.command in ("serve", "extract"):
        _check_replicas(commands[args.command], args)
    if args.command == "doctor" and args.model and not args.check:
        commands["doctor"].error("--model needs --check")
    return args


def _extract(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        metavar="FILE",
        help="a file, a folder or a quoted glob: pictures, PDFs, text, audio or video",
    )
    add("--schema", required=True, metavar="SCHEMA", help="a JSON Schema's file, or a Python type as module:Class")
    add("--prompt", metavar="TEXT", help="what the model should know beside the fields' descriptions")
    add("--locale", help="how the files write dates and numbers, such as de-DE; default: as each shows")
    add("--examples", type=Path, metavar="LABELS", help='worked examples: JSON lines with "file" and "data"')
    add("-o", "--output", type=Path, metavar="OUT", help="write here; running again resumes, and retries failed files")
    add("--each", choices=("file", "page", "document"), default="file", help="what gives one record; default: file")
    add("--overwrite", action="store_true", help="start OUT again")
    add("--confidence", action="store_true", help="add a probability for each field")
    add("--rows", metavar="POINTER", help="write CSV, with a row for each element of an array such as /items")
    _sampling_flag(parser, SAMPLING_OPTIONS["max_tokens"])
    _answer_flags(parser, thinking="off")
    _model_flags(parser)
    add = parser.add_argument_group("on Ray").add_argument
    add("--ray", action="store_true", help="share the files out over the cluster at $RAY_ADDRESS, or this machine")
    add("--replicas", type=_integer(1), metavar="N", help="copies of the model; default: one for each GPU or machine")
    _replica_flags(add)


def _read(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a PDF, a picture or a text file")
    add("--json", action="store_true", help="print one JSON object, with each word's box")
    _document_flags(add)
    _load_flag(add, LOAD_OPTIONS["reader"])


def _eval(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", type=Path, metavar="RESULTS", help="what `treadle extract` wrote")
    add("--labels", required=True, type=Path, help='JSON lines with "file" and "data", or a CSV with its columns')
    add("--json", action="store_true", help="print one JSON object")
    add("--locale", help="how a CSV of labels writes dates and numbers, such as de-DE; default: as it shows")
    add("--min-accuracy", type=_share, metavar="SHARE", help="such as 0.95; below it, the exit status is 1")


def _review(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", type=Path, metavar="RESULTS", help="what `treadle extract` wrote")
    add("--labels", type=Path, help="save corrections here; default: NAME.labels.jsonl beside RESULTS")
    add("--port", type=_integer(0, 65535), default=0, help="default: a free one")
    _opening_flags(add)
    add("--no-browser", action="store_true", help="only print the page's address")


def _document_flags(add: Callable[..., object]) -> None:
    add("--pages", metavar="RANGE", help="of documents, such as 1-3,7")
    _opening_flags(add)


def _opening_flags(add: Callable[..., object]) -> None:
    add("--password", help="of locked documents")
    add("--encoding", metavar="NAME", help="of text files, such as cp1252; default: detected")


def _chat(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="without it, each line of standard input is a turn")
    add("-a", "--attach", action="append", default=[], metavar="FILE", help="a file of any kind; may be repeated")
    add("--system", metavar="TEXT", help="a system prompt")
    for option in SAMPLING_OPTIONS.values():
        if option.flag:
            _sampling_flag(parser, option)
    _answer_flags(parser, thinking=None)
    _model_flags(parser)


def _transcribe(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="a recording or a video")
    add("-m", "--model", help=f"a hub name or a folder; default: {SPEECH_MODEL}")
    add("--format", dest="layout", choices=("text", "json", "srt", "vtt"), help="default: by OUT's ending, or text")
    add("-o", "--output", type=Path, metavar="OUT", help="a file, or a folder for several")
    add("--language", help="a code or a name; default: detected")
    add("--translate", action="store_true", help="write English, whatever is spoken")
    add("--prompt", metavar="TEXT", help="names, terms and spellings to expect")
    add("--channels", metavar="NAME,NAME", help="transcribe each channel separately, under these names")
    _model_flags(parser)


def _serve(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each option can also come from the environment: TREADLE_MODELS, TREADLE_MAX_BODY_MIB and so on."
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help="a hub name or a folder; it answers to the name given here")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=_integer(0, 65535), default=8000, help="default: %(default)s; 0 takes a free one")
    add("--memory-budget", metavar="SIZE", help="such as 8GiB; models are then loaded and unloaded to stay under it")
    add("--data-folder", type=Path, metavar="FOLDER", help="for files, batches and stored responses")
    add("--log-level", choices=("debug", "info", "warning", "error"), default="warning", help="info logs each request")
    add("--drain-timeout", type=_positive, default=30, metavar="S", help="for requests to end after SIGTERM (30)")
    add("--stuck-timeout", type=_positive, default=120, metavar="S", help="a longer step fails /health (120)")

    add = parser.add_argument_group("access").add_argument
    add(
        "--api-key",
        dest="keys",
        action="append",
        default=[],
        metavar="KEY",
        help="clients must send it; may be repeated",
    )
    add("--media-folder", type=Path, metavar="FOLDER", help="let requests name files under this folder")
    add("--allow-host", action="append", default=[], metavar="HOST", help="let media come from this private host")
    add("--allow-origin", action="append", default=[], metavar="URL", help="let this site's web pages call the server")
    add("--adapter", action="append", default=[], metavar="[NAME=]SOURCE", help="a LoRA adapter that requests may name")
    add("--allow-profile", action="store_true", help="turn on /profile")
    add("--allow-sleep", action="store_true", help="turn on /sleep and /wake_up")

    limits = parser.add_argument_group("limits")
    for flag, kind, default, purpose in (
        ("--max-body-mib", _integer(1), 384, "largest request"),
        ("--max-nesting", _integer(8, 512), 256, "deepest JSON"),
        ("--max-inputs", _integer(1), 2048, "texts in a request to embed, rerank or classify"),
        ("--max-megapixels", _positive, 256, "largest picture"),
        ("--max-audio-hours", _positive, 4, "longest recording"),
        ("--max-pages", _integer(1), 2048, "pages or video frames decoded from a file"),
        ("--max-media-items", _integer(1), 256, "media items in a prompt"),
        ("--max-media-tokens", _integer(1), None, "prompt tokens for one item's pictures"),
        ("--download-timeout", _positive, 30, "seconds to fetch a URL"),
        ("--decode-timeout", _positive, 60, "seconds to decode a page, a frame or a stretch of sound"),
    ):
        limits.add_argument(flag, type=kind, default=default, metavar="N", help=f"{purpose} ({default or 'no limit'})")
    _model_flags(parser, remote=False)
    add = parser.add_argument_group("on Ray Serve").add_argument
    add(
        "--replicas",
        type=_integer(1),
        metavar="N",
        help="copies to run, on the cluster at $RAY_ADDRESS or this machine",
    )
    add("--max-replicas", type=_integer(1), metavar="N", help="add copies under load, up to this many")
    _replica_flags(add)


def _replica_flags(add: Callable[..., object]) -> None:
    add("--replica-cpus", type=_positive, metavar="N", help="cores for each copy; default: an even share")
    add("--replica-gpus", type=_positive, metavar="N", help="GPUs for each copy; default: those that it needs")


def _check_replicas(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    switch = "replicas" if args.command == "serve" else "ray"
    for name in ("replicas", "max_replicas", "replica_cpus", "replica_gpus"):
        if getattr(args, name, None) and not getattr(args, switch):
            parser.error(f"--{name.replace('_', '-')} needs --{switch}")
    if (maximum := getattr(args, "max_replicas", None)) and maximum < args.replicas:
        parser.error("--max-replicas is less than --replicas")


def _batch(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, metavar="IN", help="a JSON line for each request")
    add("-o", "--output", required=True, type=Path, metavar="OUT", help="write here; running again resumes")
    add("-m", "--model", help="answers every row; default: the model that each row names")
    add("--overwrite", action="store_true", help="start OUT again")
    add("--concurrency", type=_integer(1), default=32, metavar="N", help="rows under way at once; default: %(default)s")
    _model_flags(parser, remote=False)


def _models(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the list as JSON")
    actions = parser.add_subparsers(dest="action", metavar="ACTION")
    add = actions.add_parser("pull", help="`pull NAME` downloads a model, for use with no network").add_argument
    add("names", nargs="+", metavar="NAME", help="a model or an adapter on the hub, or `reader` for the one for scans")
    add("--revision", help="a branch, a tag or a commit")
    add("--trust-remote-code", action="store_true", help="also fetch the model's own code, and run its config's")
    purpose = "deletes a model's packed cache, and its download in the Hugging Face cache, which other programs share"
    add = actions.add_parser("remove", help=f"`remove NAME` {purpose}", description=f"This {purpose}.").add_argument
    add("names", nargs="+", metavar="NAME", help="as listed, or REPOSITORY:TAG; a folder of your own is kept")
    add("-y", "--yes", action="store_true", help="do not ask first, as it otherwise does on a terminal")
    add("--dry-run", action="store_true", help="only say what would be deleted, with sizes")


def _bench(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--model", help=f"a hub name or a folder; default: {BENCH_MODEL}")
    parser.add_argument("--layers", action="store_true", help="time each kind of op and each layer instead")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    _model_flags(parser)


def _doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--check", action="store_true", help="compare the device's kernels with the reference")
    parser.add_argument("-m", "--model", help="with --check, the model whose shapes to check; default: a standard set")
    add = parser.add_argument_group("loading the model", argument_default=argparse.SUPPRESS).add_argument
    for name in DOCTOR_OPTIONS:
        _load_flag(add, LOAD_OPTIONS[name])


def _answer_flags(parser: argparse.ArgumentParser, thinking: str | None) -> None:
    add = parser.add_argument
    add("-m", "--model", help="a hub name or a folder; default: by the kind of file")
    add("--detail", choices=("auto", "low", "high"), default="auto", help="of pictures; low is much faster")
    _document_flags(add)
    add("--fps", type=_positive, metavar="N", help="video frames a second")
    add("--frames", type=_integer(1), metavar="N", help="most frames of a video")
    add("--channels", metavar="NAMES", help="transcribe each channel separately, such as agent,customer")
    add("--language", help="of recordings; default: detected")
    add("--media-tokens", type=_integer(1), metavar="N", help="most prompt tokens for one file's pictures")
    shown = thinking or "the model's own"
    add("--thinking", type=_thinking, default=thinking, metavar="on|off|N", help=f"N is a budget; default: {shown}")


def _sampling_flag(parser: argparse.ArgumentParser, option: Option) -> None:
    read = _integer(*option.range) if option.type == "integer" else float  # the SDK checks a float's range
    parser.add_argument(f"--{option.name.replace('_', '-')}", type=read, metavar="N", help=_help(option))


def _model_flags(parser: argparse.ArgumentParser, remote: bool = True) -> None:
    """The keywords of `LLM`. One that is not given stays out of the namespace, and so keeps `LLM`'s default."""
    add = parser.add_argument_group("loading the model", argument_default=argparse.SUPPRESS).add_argument
    for option in LOAD_OPTIONS.values():
        if remote or option.scope != "remote":
            _load_flag(add, option)


def _load_flag(add: Callable[..., object], option: LoadOption) -> None:
    by_kind: dict[str, dict[str, Any]] = {
        "boolean": {"action": "store_true"},
        "choice": {"choices": [choice or "none" for choice in option.choices]},
        "count": {"type": _integer(option.minimum), "metavar": "N"},
        "file": {"type": Path, "metavar": "FILE"},
    }
    flag = "--chat-format" if option.name == "format" else f"--{option.name.replace('_', '-')}"  # --format is OUT's
    add(flag, dest=option.name, help=_help(option), **by_kind.get(option.kind, {"metavar": option.kind.upper()}))


def _help(option: Option | LoadOption) -> str:
    return option.description[0].lower() + option.description[1:].removesuffix(".")


def _integer(minimum: int, maximum: int = MAX_INT) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and minimum <= int(text) <= maximum):
            raise argparse.ArgumentTypeError(f"must be a whole number from {minimum} to {maximum}, not {text!r}")
        return int(text)

    return read


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1e9:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (share := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) <= 1:
            return share
    raise argparse.ArgumentTypeError(f"must be a share from 0 to 1, such as 0.95 or 95%, not {text!r}")


def _thinking(text: str) -> bool | int:
    if text in ("on", "off"):
        return text == "on"
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be on, off or a number of tokens, not {text!r}")
    return int(text)
