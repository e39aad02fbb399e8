"""`treadle chat`: one streamed answer, or a conversation."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TextIO

from treadle.cli import models
from treadle.cli.console import SOME_FAILED, notice, printable
from treadle.cli.inputs import check_flags, find_input, inspect_input
from treadle.cores.default_models import PICTURE_MODEL, TEXT_MODEL, VIDEO_MODEL
from treadle.intake import chat_request
from treadle.llm import LLM
from treadle.types.options import Message, Part
from treadle.types.snapshots import MAX_COPY_BYTES
from treadle_multimodal import fetch, locate_item
from treadle_types.errors import TreadleError
from treadle_types.media import Media
from treadle_types.options import SAMPLING_OPTIONS


def run(args: Namespace) -> int:
    sampling = [option.name for option in SAMPLING_OPTIONS.values() if option.flag]
    options = {name: getattr(args, name) for name in ("system", "thinking", *sampling)}
    chat_request(args.prompt or "", **options)  # checks the options before the model loads
    check_flags(args)
    files = [inspect_input(name, find_input(name, args.password), args) for name in args.attach]
    attached = [_snapshot(file.media) for file in files]
    kinds = {file.kind for file in files}
    default = VIDEO_MODEL if "video" in kinds else PICTURE_MODEL if "picture" in kinds else TEXT_MODEL
    name = default if args.model is None else args.model
    with LLM(models.load(args, name, for_sound=any(file.has_sound for file in files))) as llm:
        if args.prompt is None:
            return _converse(llm, attached, options)
        _answer(llm, [], [*attached, args.prompt], options)
    return 0


def _snapshot(item: Media) -> Media:
    """Read an attachment now, so that later turns do not see a file that was overwritten meanwhile."""
    content = locate_item(item)
    return replace(item, source=fetch(content) if content.size <= MAX_COPY_BYTES else content)


def _converse(llm: LLM, attached: Sequence[Part], options: Mapping[str, Any]) -> int:
    history: list[Message] = []
    status = 0
    for line in _lines():
        try:
            history = _answer(llm, history, [line] if history else [*attached, line], options)
        except TreadleError as error:
            notice(error)
            status = SOME_FAILED
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            notice("stopped; that turn is forgotten")
    return status


def _lines() -> Iterator[str]:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        yield from (line.rstrip("\r\n") for line in sys.stdin if line.strip())
        return
    import readline  # noqa: F401  (gives `input` editing and history)

    notice("Ctrl-C stops an answer, and Ctrl-D ends the conversation")
    try:
        while True:
            if (line := input("> ")).strip():
                yield line
    except EOFError:
        print()


def _answer(llm: LLM, history: list[Message], parts: list[Part], options: Mapping[str, Any]) -> list[Message]:
    """Streams the answer to standard output and its reasoning to standard error, and gives the new history."""
    last_target: TextIO | None = None
    messages = [*history, {"role": "user", "content": parts}]
    try:
        with llm.stream(messages, **options) as stream:
            for event in stream:
                if event.type == "text" or event.type == "reasoning":
                    target = sys.stdout if event.type == "text" else sys.stderr
                    if last_target and last_target is not target:
                        print(file=last_target, flush=True)
                    last_target = target
                    print(printable(event.text) if target.isatty() else event.text, end="", file=target, flush=True)
            reply = stream.reply
    finally:
        if last_target:
            print(file=last_target, flush=True)
    if reply.finish_reason == "length":
        notice(f"the answer was cut off after {reply.usage.completion_tokens} tokens")
    # Not `reply.messages`, which would hold a copy of every file.
    return [*messages, {"role": "assistant", "content": reply.text, "reasoning": reply.reasoning}]
