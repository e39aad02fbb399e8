"""From a request to a validated reply: describe the schema, generate, validate, and retry."""

import json
import re
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from treadle.concurrency.flow import Flow, Task, Wait, flat_map, in_thread
from treadle.structured.instructions import retry_turns, with_format_instructions
from treadle.structured.validation import json_reader, schema_text
from treadle.types.job import Core, Update, Usage
from treadle.types.reply import Reply, ReplyBuilder, merge_choices
from treadle.types.request import Request
from treadle_engine import GrammarLimits, compiling
from treadle_types.errors import ContextLengthError, OutputError
from treadle_types.events import Event
from treadle_types.grammar import Json

MAX_INLINE_CHARACTERS = 4096  # validating more than this would block an event loop
_SLOW_KEYWORDS = re.compile(r'[rR]ef"|"pattern|"format"|"unique|"unevaluated')  # slow to validate


def answer(
    core: Core, request: Request, retries: int = 1, *, check_calls: bool = True, untrusted: bool = False
) -> Task[Reply]:
    """Run a request to its complete, validated reply.

    Args:
        core: The model.
        request: What to ask.
        retries: How often to ask again after an invalid answer. A reply that is still invalid has an `error`.
        check_calls: Whether to validate the arguments of strict tools. A call that stays invalid raises `OutputError`.
        untrusted: True for a server's client, whose schema can take seconds to check however short it is, and so is
            checked on a worker thread. Otherwise validators run on the caller's thread.
    """
    prompted = yield from _prepare(request, untrusted)
    builders = yield from _generate(core, prompted)
    usage = _total_usage(builders)
    replies = []
    for builder in builders:
        reply, retry_request = (yield from _validated_reply(request, builder, check_calls, untrusted)), prompted
        for _ in range(retries if request.turns else 0):
            if not reply.error or reply.finish_reason == "length":  # a second try would be cut off too
                break
            retry_request = replace(
                retry_request.with_turns([*retry_request.turns, *retry_turns(reply)]),
                sampling={**retry_request.sampling, "n": 1},
            )
            try:
                retried = yield from _generate(core, retry_request)
            except ContextLengthError:  # the retry does not fit, so the validation error stands
                break
            usage += _total_usage(retried)
            reply = yield from _validated_reply(request, retried[0], check_calls, untrusted)
        if reply.error and reply.finish_reason == "tool_calls":
            raise reply.error
        replies.append(reply)
    return merge_choices(replies, usage)


def updates(core: Core, request: Request, *, check_calls: bool = True, untrusted: bool = False) -> Flow[Update, Reply]:
    """Stream every choice's updates. An invalid answer raises `OutputError`. The arguments are as for `answer`."""
    prompted = yield from _prepare(request, untrusted)
    builders = [ReplyBuilder() for _ in range(request.sampling.get("n", 1))]
    replies: dict[int, Reply] = {}
    with core.submit(prompted) as job:
        while len(replies) < len(builders):
            yield Wait(partial(job.when_ready, each=True), _status(builders))
            for update in job.take():
                builders[update.index].add(update)
                if update.end:
                    reply = yield from _validated_reply(request, builders[update.index], check_calls, untrusted)
                    replies[update.index] = reply
                    if reply.error and reply.finish_reason != "length":
                        yield replace(update, end=None)
                        raise reply.error
                yield update
    return merge_choices([replies[index] for index in range(len(builders))], _total_usage(builders))


def events(core: Core, request: Request, *, check_calls: bool = True) -> Flow[Event, Reply]:
    """Stream the first choice's events."""

    def first_choice(item: Update | Wait) -> Sequence[Event | Wait]:
        if isinstance(item, Wait):
            return [item]
        return item.events if item.index == 0 else []

    return flat_map(updates(core, request, check_calls=check_calls), first_choice)


def _prepare(request: Request, untrusted: bool) -> Task[Request]:
    """Compile the schemas, and return the request with its format instructions."""
    schemas = _schemas(request)

    def prepare() -> Request:
        with compiling(GrammarLimits()) if len(schemas) > 1 else nullcontext():  # one time limit for them all
            for schema in schemas:
                json_reader(schema)
                _compiled(schema).set()
        return with_format_instructions(request)

    is_new = untrusted and not all(_compiled(schema).is_set() for schema in schemas)
    if is_new or sum(map(len, schemas)) > MAX_INLINE_CHARACTERS:
        return (yield from in_thread(prepare))
    return prepare()


def _schemas(request: Request) -> list[str]:
    node = request.shape and request.shape.node
    return [*_strict_tools(request).values(), *([node.schema] if isinstance(node, Json) else [])]


@lru_cache(maxsize=64)  # fewer than `json_reader` keeps
def _compiled(schema: str) -> threading.Event:
    """A flag that is set once the schema's validator is in the cache."""
    return threading.Event()


def _generate(core: Core, request: Request) -> Task[list[ReplyBuilder]]:
    """Submit a request, and wait until every choice has finished."""
    builders = [ReplyBuilder() for _ in range(request.sampling.get("n", 1))]
    with core.submit(request) as job:
        while not all(builder.end for builder in builders):
            yield Wait(partial(job.when_ready, each=False), _status(builders))
            for update in job.take():
                builders[update.index].add(update)
    return builders


def _status(builders: list[ReplyBuilder]) -> str:
    tokens = sum(len(builder.token_ids) for builder in builders)
    return f"{tokens} tokens written" if tokens else "reading the prompt"


def _total_usage(builders: list[ReplyBuilder]) -> Usage:
    """The usage of all the choices, with their shared prompt counted once."""
    first = builders[0].usage
    total = sum((builder.usage for builder in builders), Usage())
    return replace(total, prompt_tokens=first.prompt_tokens, cached_tokens=first.cached_tokens)


def _validated_reply(request: Request, builder: ReplyBuilder, check_calls: bool, untrusted: bool) -> Task[Reply]:
    """Build the reply, on a worker thread if validating an untrusted schema may be slow."""
    if untrusted and (request.shape or builder.calls):
        assert builder.end
        unenforced = request.shape and not request.shape.is_json and not builder.end.enforced
        is_long = builder.calls or sum(map(len, builder.text)) > MAX_INLINE_CHARACTERS
        if unenforced or is_long or any(map(_is_slow, _schemas(request))):
            return (yield from in_thread(_build_reply, request, builder, check_calls))
    return _build_reply(request, builder, check_calls)


def _is_slow(schema: str) -> bool:
    return len(schema) > MAX_INLINE_CHARACTERS or bool(_SLOW_KEYWORDS.search(schema))


def _build_reply(request: Request, builder: ReplyBuilder, check_calls: bool) -> Reply:
    reply: Reply[Any] = Reply(request, builder)
    strict = _strict_tools(request) if check_calls and reply.finish_reason == "tool_calls" else {}
    for call in reply.tool_calls:
        if call.name in strict:
            read = json_reader(strict[call.name])
            try:
                read(json.dumps(call.arguments))
            except ValueError as error:  # no grammar enforces every keyword
                reply.error = OutputError(f"the arguments of {call.name} are invalid: {error}", reply.text)
    return reply


def _strict_tools(request: Request) -> dict[str, str]:
    functions = (tool["function"] for tool in request.tools)
    return {f["name"]: schema_text(f["parameters"]) for f in functions if f.get("strict") and "parameters" in f}
