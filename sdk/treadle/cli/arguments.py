"""The command line's grammar. It imports nothing heavy, so that help and usage errors are instant."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from treadle.cli.console import UsageError

PICTURE_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
TEXT_MODEL = "HuggingFaceTB/SmolLM3-3B"
BENCH_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # an abbreviation would break when a flag is added

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="treadle", description="Schema-valid objects and tool calls from open models.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary, add_arguments in (
        ("extract", "read pictures or text files into JSON that follows a schema", _extract),
        ("chat", "stream one answer, or hold a conversation", _chat),
        ("serve", "serve models over an OpenAI-compatible API", _serve),
        ("bench", "measure a model's speed beside this machine's limits", _bench),
        ("doctor", "show what was found on this machine, and what was chosen", _doctor),
    ):
        add_arguments(commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."))
    args = parser.parse_args(argv)
    if args.version:
        from treadle.cli.doctor import installed

        print("treadle", installed("treadle"))
        parser.exit()
    if not args.command:
        parser.error(f"give a command: {', '.join(commands.choices)}")
    return args


def _extract(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="a picture or a text file")
    add("--schema", required=True, type=Path, metavar="FILE", help="a JSON Schema")
    add("--prompt", metavar="TEXT", help="what to ask about each file")
    add("-o", "--output", type=Path, metavar="OUT", help="write here; running again resumes, and retries failed files")
    add("--overwrite", action="store_true", help="start OUT again")
    add("--confidence", action="store_true", help="add a probability for each field")
    add("--rows", metavar="POINTER", help="write CSV, with a row for each element of an array such as /items")
    _answer_flags(parser, thinking="off")
    _model_flags(parser)


def _chat(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="without it, each line of standard input is a turn")
    add("-a", "--attach", action="append", default=[], metavar="FILE", help="a picture or a text file; may be repeated")
    add("--system", metavar="TEXT", help="a system prompt")
    add("--temperature", type=float, metavar="T", help="0 always takes the likeliest token")
    _answer_flags(parser, thinking=None)
    _model_flags(parser)


def _serve(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a hub name or a folder; it answers to the name given here")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=_whole(0, 65535), default=8000, help="default: %(default)s; 0 takes a free one")
    add("--api-key", dest="key", metavar="KEY", help="the key that clients must send; default: $TREADLE_API_KEY")
    add("--media-folder", type=Path, metavar="FOLDER", help="let requests name files under this folder")
    add("--allow-host", action="append", default=[], metavar="HOST", help="let media come from this private host")
    add("--max-body-mib", type=_whole(1), default=384, metavar="N", help="largest request; default: %(default)s")
    add("--max-nesting", type=_whole(8, 512), default=256, metavar="N", help="deepest JSON; default: %(default)s")
    _model_flags(parser, remote=False)


def _bench(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--model", help=f"a hub name or a folder; default: {BENCH_MODEL}")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    _model_flags(parser)


def _doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _answer_flags(parser: argparse.ArgumentParser, thinking: str | None) -> None:
    add = parser.add_argument
    add("-m", "--model", help=f"a hub name or a folder; default: {PICTURE_MODEL} for pictures, {TEXT_MODEL} for text")
    add("--detail", choices=("auto", "low", "high"), default="auto", help="of pictures; low is much faster")
    add("--max-tokens", type=_whole(1), metavar="N", help="longest answer; default: the context that is left")
    shown = thinking or "the model's own"
    add("--thinking", type=_thinking, default=thinking, metavar="on|off|N", help=f"N is a budget; default: {shown}")


def _model_flags(parser: argparse.ArgumentParser, remote: bool = True) -> None:
    """The keywords of `LLM`. One that is not given stays out of the namespace, and so keeps `LLM`'s default."""
    add = parser.add_argument_group("loading the model", argument_default=argparse.SUPPRESS).add_argument
    add("--quantization", choices=("none", "int8", "int4", "fp8"), help="default: int8 for a default model on a CPU")
    add("--device", help="auto, or a torch device name")
    add("--backend", choices=("auto", "native", "triton", "reference"))
    add("--dtype", choices=("auto", "float32", "bfloat16", "float16"))
    add("--kv-dtype", choices=("auto", "int8", "fp8"))
    add("--kv-cache-size", metavar="SIZE", help="auto, or a size such as 2GiB")
    add("--encoder-cache-size", metavar="SIZE", help="memory for the embeddings of pictures")
    add("--max-context", type=_whole(1), metavar="N", help="default: the model's own")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--trust-remote-code", action="store_true")
    add("--chat-template", type=Path, metavar="FILE", help="a Jinja template in place of the model's")
    add("--chat-format", dest="format", metavar="NAME", help="of reasoning and tool calls; default: detected")
    add("--step-tokens", type=_whole(1), metavar="N", help="most tokens in one forward pass")
    add("--max-sequences", type=_whole(1), metavar="N", help="most sequences in one forward pass")
    add("--max-waiting", type=_whole(1), metavar="N", help="most requests that may wait")
    # `LLM` refuses all but the defaults of these, so help does not offer them.
    add("--transcriber", help=argparse.SUPPRESS)
    add("--tensor-parallel", type=_whole(1), help=argparse.SUPPRESS)
    add("--pipeline-parallel", type=_whole(1), help=argparse.SUPPRESS)
    if remote:
        add("--base-url", help=argparse.SUPPRESS)
        add("--api-key", help=argparse.SUPPRESS)


def _whole(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} to {most}, not {text!r}")
        return int(text)

    return read


def _thinking(text: str) -> bool | int:
    if text in ("on", "off"):
        return text == "on"
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be on, off or a number of tokens, not {text!r}")
    return int(text)
