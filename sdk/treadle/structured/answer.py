"""One request to one validated reply: show the schema, fold the stream, check the answer, and ask again."""

import json
import re
import threading
from collections.abc import Generator
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from treadle.concurrency.flow import Flow, Wait, in_thread
from treadle.structured.instructions import correction, with_format_instructions
from treadle.structured.validation import json_reader, schema_text
from treadle.types.job import Core, Update, Usage
from treadle.types.media import is_volatile, snapshot_if_mutable
from treadle.types.reply import Reply, ReplyBuilder, merge_choices
from treadle.types.request import Request
from treadle_engine.grammar.limits import GrammarLimits, compiling
from treadle_types.errors import ContextLengthError, OutputError
from treadle_types.events import Event
from treadle_types.grammar import Json

QUICK_SCHEMA = 4096  # characters; checking more than this would hold up an event loop
_MAY_BE_SLOW = re.compile(r'[rR]ef"|"pattern|"format"|"unique|"unevaluated')  # to validate against


def answer(
    core: Core, request: Request, retries: int = 1, *, check_calls: bool = True, untrusted: bool = False
) -> Generator[Wait, None, Reply]:
    """Run a request to its complete, validated reply.

    Args:
        core: The model.
        request: What to ask.
        retries: How often to ask again after an invalid answer. A reply that is still invalid has an `error`.
        check_calls: Whether to validate the arguments of strict tools. A call that stays invalid raises `OutputError`.
        untrusted: True for a server's client, whose schema can take seconds to check however short it is, and so is
            checked on a worker thread. Otherwise validators run on the caller's thread.
    """
    request, shown = yield from _prepare(request, untrusted)
    drafts = yield from _drafts(core, shown)
    usage = _usage(drafts)
    replies = []
    for draft in drafts:
        reply, asked = (yield from _checked(request, draft, check_calls, untrusted)), shown
        for _ in range(retries if request.turns else 0):
            if not reply.error or reply.finish_reason == "length":  # a second try would be cut off too
                break
            asked = replace(asked.with_turns([*asked.turns, *correction(reply)]), sampling={**asked.sampling, "n": 1})
            try:
                again = yield from _drafts(core, asked)
            except ContextLengthError:  # no room to ask again, so the answer's own fault stands
                break
            usage += _usage(again)
            reply = yield from _checked(request, again[0], check_calls, untrusted)
        if reply.error and reply.finish_reason == "tool_calls":
            raise reply.error
        replies.append(reply)
    return merge_choices(replies, usage)


def updates(core: Core, request: Request, *, check_calls: bool = True, untrusted: bool = False) -> Flow[Update, Reply]:
    """Every choice's updates as they come. An invalid answer raises `OutputError` in place of its choice's end."""
    request, shown = yield from _prepare(request, untrusted)
    drafts = [ReplyBuilder() for _ in range(request.sampling.get("n", 1))]
    replies: dict[int, Reply] = {}
    job = core.submit(shown)
    try:
        while len(replies) < len(drafts):
            yield Wait(partial(job.when_ready, each=True), _status(drafts))
            for update in job.take():
                drafts[update.index].add(update)
                if update.end:
                    reply = replies[update.index] = yield from _checked(
                        request, drafts[update.index], check_calls, untrusted
                    )
                    if reply.error and reply.finish_reason != "length":
                        yield replace(update, end=None)
                        raise reply.error
                yield update
    finally:
        job.cancel()
    return merge_choices([replies[index] for index in range(len(drafts))], _usage(drafts))


def events(core: Core, request: Request, *, check_calls: bool = True) -> Flow[Event, Reply]:
    """The first choice's events as they come."""
    with closing(updates(core, request, check_calls=check_calls)) as flow:
        while True:
            try:
                item = next(flow)
            except StopIteration as stop:
                reply: Reply = stop.value
                return reply
            if isinstance(item, Wait):
                yield item
            elif item.index == 0:
                yield from item.events


def _prepare(request: Request, untrusted: bool) -> Generator[Wait, None, tuple[Request, Request]]:
    """The request as the reply remembers it, and as the model sees it. A bad schema is refused before any token."""
    schemas = _schemas(request)

    def prepare() -> tuple[Request, Request]:
        with compiling(GrammarLimits()) if len(schemas) > 1 else nullcontext():  # one allowance of time for them all
            for schema in schemas:
                json_reader(schema)
                _seen(schema).set()
        kept = request.with_media(snapshot_if_mutable)
        return kept, with_format_instructions(kept)

    unknown = untrusted and not all(_seen(schema).is_set() for schema in schemas)
    if unknown or sum(map(len, schemas)) > QUICK_SCHEMA or any(map(is_volatile, request.media)):
        return (yield from in_thread(prepare))
    return prepare()


def _schemas(request: Request) -> list[str]:
    node = request.shape and request.shape.node
    return [*_strict_tools(request).values(), *([node.schema] if isinstance(node, Json) else [])]


@lru_cache(maxsize=64)  # fewer than `json_reader` keeps
def _seen(schema: str) -> threading.Event:
    return threading.Event()


def _drafts(core: Core, request: Request) -> Generator[Wait, None, list[ReplyBuilder]]:
    drafts = [ReplyBuilder() for _ in range(request.sampling.get("n", 1))]
    job = core.submit(request)
    try:
        while not all(draft.end for draft in drafts):
            yield Wait(partial(job.when_ready, each=False), _status(drafts))
            for update in job.take():
                drafts[update.index].add(update)
    finally:
        job.cancel()
    return drafts


def _status(drafts: list[ReplyBuilder]) -> str:
    tokens = sum(len(draft.token_ids) for draft in drafts)
    return f"{tokens} tokens written" if tokens else "reading the prompt"


def _usage(drafts: list[ReplyBuilder]) -> Usage:
    """Choices share their prompt."""
    first = drafts[0].usage
    total = sum((draft.usage for draft in drafts), Usage())
    return replace(total, prompt_tokens=first.prompt_tokens, cached_tokens=first.cached_tokens)


def _checked(request: Request, draft: ReplyBuilder, check_calls: bool, untrusted: bool) -> Generator[Wait, None, Reply]:
    if untrusted and (request.shape or draft.calls):
        assert draft.end
        unenforced = request.shape and not request.shape.is_json and not draft.end.enforced
        long = draft.calls or sum(map(len, draft.text)) > QUICK_SCHEMA
        if unenforced or long or any(len(s) > QUICK_SCHEMA or _MAY_BE_SLOW.search(s) for s in _schemas(request)):
            return (yield from in_thread(_reply, request, draft, check_calls))
    return _reply(request, draft, check_calls)


def _reply(request: Request, draft: ReplyBuilder, check_calls: bool) -> Reply:
    reply: Reply[Any] = Reply(request, draft)
    strict = _strict_tools(request) if check_calls and reply.finish_reason == "tool_calls" else {}
    for call in reply.tool_calls:
        if call.name in strict:
            read = json_reader(strict[call.name])
            try:
                read(json.dumps(call.arguments))
            except ValueError as complaint:  # no grammar enforces every keyword
                reply.error = OutputError(f"the arguments of {call.name} are invalid: {complaint}", reply.text)
    return reply


def _strict_tools(request: Request) -> dict[str, str]:
    functions = (tool["function"] for tool in request.tools)
    return {f["name"]: schema_text(f["parameters"]) for f in functions if f.get("strict") and "parameters" in f}
