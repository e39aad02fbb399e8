"""The grammar of a whole turn: reasoning, then calls or an answer."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

from treadle_parsers.encodings.json_objects import JsonCall
from treadle_parsers.registry import get_format
from treadle_parsers.spec import Calls, Format
from treadle_parsers.syntax import template
from treadle_parsers.syntax.nodes import NOTHING, one_of, optional, regex_literal, separated, series
from treadle_parsers.syntax.schema import SchemaView, tool_schemas
from treadle_parsers.syntax.template import split_at
from treadle_types.errors import RequestError, SchemaError
from treadle_types.grammar import Free, Marker, Node, OneOf, Regex, Repeat, Series, Text

_NUMBER = Regex("[0-9]{1,4}")
_FIELDS = {"index": _NUMBER, "ordinal": _NUMBER, "id": Regex("[A-Za-z0-9]{9}")}
_AFTER_MENTION = r"""(?:(?: [A-Za-z(]|</|[.,;:!?)'"`])[\s\S]*)?"""  # follows a marker in prose, never in a call
_LINE_BREAKS = Regex(r"\n{1,2}")


def turn_grammar(
    format: str | Format,
    *,
    tools: Iterable[Mapping[str, Any]] | None = None,
    tool_choice: str | Mapping[str, Any] | None = "auto",
    parallel_tool_calls: bool = True,
    answer: Node | None = None,
    thinking: bool = False,
    starts_in_reasoning: bool = False,
    loose: Collection[str] = (),
) -> Node | None:
    """Builds the grammar of what the model may write in one turn. Returns None if there is no constraint.

    `tool_choice` is "auto", "required", "none", a tool's name or OpenAI's object that names one; a named tool is called
    once. Arguments follow each tool's schema, except that the tools named in `loose` take any object. `answer`
    constrains what the model says when it makes no call. `thinking` lets it open a reasoning block first.
    """
    spec = get_format(format)
    offered = tool_schemas(tools)
    chosen, must_call, is_single_call = _resolve_tool_choice(offered, tool_choice)
    if chosen and not spec.calls:
        raise RequestError(f"format {spec.name!r} has no tool calls")
    if not offered and answer is None:
        return None
    chosen = {name: SchemaView({"type": "object"}) if name in loose else schema for name, schema in chosen.items()}
    try:
        parallel = parallel_tool_calls and not is_single_call
        runs = [_calls_grammar(style, chosen, parallel, answer is not None) for style in spec.calls if chosen]
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise SchemaError(f"a tool's parameters are not a usable JSON Schema: {error}") from None
    may_think = bool(spec.reasoning) and thinking and not starts_in_reasoning
    options = []
    if not must_call:
        text = answer or _free_text(spec, has_tools=bool(offered), may_think=may_think)
        options += _answers(spec, text, one_of(*runs) if runs and answer is None else None)
    if runs and (must_call or answer is not None or not _follows_bare_text(spec)):
        options += _only_calls(spec, one_of(*runs))
    body = one_of(*options)
    if starts_in_reasoning and spec.reasoning:
        return _from_inside_reasoning(spec, body, runs)
    if may_think:
        # With its line break: history writes one, and a turn that lacks it would miss the prefix cache.
        openers = (template.grammar(split_at(block, "text")[0]) for block in spec.reasoning)
        opener = series(NOTHING if spec.after_reasoning else optional(_LINE_BREAKS), one_of(*openers))
        return one_of(series(opener, _from_inside_reasoning(spec, body, runs)), body)
    return body


def _resolve_tool_choice(
    offered: dict[str, SchemaView], tool_choice: str | Mapping[str, Any] | None
) -> tuple[dict[str, SchemaView], bool, bool]:
    """The tools that may be called, whether one must be, and whether only once."""
    if tool_choice is None or tool_choice in ("auto", "none"):
        return {} if tool_choice == "none" else offered, False, False
    if tool_choice == "required":
        if not offered:
            raise RequestError("tool_choice is 'required', but there are no tools")
        return offered, True, False
    name = tool_choice if isinstance(tool_choice, str) else tool_choice.get("function", tool_choice).get("name")
    if name not in offered:
        raise RequestError(f"tool_choice names {name!r:.80}, which is not among the tools")
    return {name: offered[name]}, True, True


def _calls_grammar(style: Calls, tools: dict[str, SchemaView], parallel: bool, beside_answer: bool) -> Node:
    # What comes before the name is shared, so that a matcher follows one path until the tools differ.
    shared, field, named = style.head.partition("{name}")
    encoding = style.arguments
    is_whole = beside_answer and style.bare and isinstance(encoding, JsonCall) and encoding.name_key
    arguments = cast(JsonCall, encoding).whole_grammar if is_whole else encoding.grammar
    calls = [
        series(template.grammar(field + named, {**_FIELDS, "name": Text(name)}), arguments(name, schema, style.tail))
        for name, schema in tools.items()
    ]
    call = series(template.grammar(shared, _FIELDS), one_of(*calls), template.grammar(style.tail))
    run = separated(call, template.grammar(style.between), maximum=None if parallel and style.parallel else 1)
    return series(template.grammar(style.before), run, template.grammar(style.after))


def _from_inside_reasoning(spec: Format, body: Node, runs: list[Node]) -> Node:
    """The grammar from inside a reasoning block on. Some models go straight to their calls without closing it."""
    closers = [split_at(block, "text")[1] for block in spec.reasoning]
    stops = tuple(dict.fromkeys(template.plain_text(closer).strip() for closer in closers))
    # Models that share a format differ in the line breaks that they put after the block.
    gap = template.grammar(spec.after_reasoning) if spec.after_reasoning else optional(_LINE_BREAKS)
    closed = series(one_of(*map(Marker, stops)), gap, body)
    leads = tuple(dict.fromkeys(template.leading_literal(style.opener) for style in spec.calls))
    if not runs or spec.after_reasoning or not all(leads) or any(style.bare for style in spec.calls):
        return series(Free(stops), closed)
    mention = series(one_of(*map(Marker, leads)), Free(stops + leads, (_AFTER_MENTION,)))
    # A thinking budget forces the closer wherever the grammar takes it, which must not be inside an argument.
    calls = _with_stops(one_of(*runs), stops, {})
    after_draft = Free(stops, unless=rf"\s*(?:{'|'.join(map(regex_literal, leads))})")
    unclosed = series(calls, optional(series(after_draft, closed)))
    return series(Free(stops + leads), Repeat(mention, 0, None), one_of(closed, unclosed))


def _with_stops(node: Node, stops: tuple[str, ...], done: dict[int, Node]) -> Node:
    """The same tree, with none of `stops` in its free text."""
    if id(node) not in done:
        match node:
            case Free():
                done[id(node)] = replace(node, stops=node.stops + stops)
            case Series():
                done[id(node)] = Series(tuple(_with_stops(part, stops, done) for part in node.parts))
            case OneOf():
                done[id(node)] = OneOf(tuple(_with_stops(option, stops, done) for option in node.options))
            case Repeat():
                done[id(node)] = replace(node, part=_with_stops(node.part, stops, done))
    return done.get(id(node), node)


def _free_text(spec: Format, *, has_tools: bool, may_think: bool) -> Free:
    """The grammar of text that the parser can only read as content."""
    styles = (*spec.calls, *spec.also_reads) if has_tools else ()
    markers = [style.opener for style in styles if not style.bare and style.opener[0] != " "] + list(spec.ignored)
    markers += [split_at(block, "text")[0] for block in spec.reasoning if may_think and not spec.after_reasoning]
    stops = tuple(dict.fromkeys(filter(None, map(template.leading_literal, markers))))
    return Free(stops, unless=next((_start_of_bare_call(style) for style in styles if style.bare), None))


def _start_of_bare_call(style: Calls) -> str:
    keys = "|".join(map(re.escape, style.arguments.first_keys()))
    start = rf'\{{\s*"(?:{keys})"' if keys else r"[A-Za-z0-9_.:/-]+\s*" + re.escape(split_at(style.head, "name")[1])
    return r"\s*" + "".join(re.escape(piece) + r"\s*" for piece in template.pieces(style.before)) + start


def _follows_bare_text(spec: Format) -> bool:
    """Whether a turn of calls alone is already one of the turns with text, whose text is empty."""
    return any(re.fullmatch(r"\{text\}\s*\{calls\}", turn) for turn in spec.turns)


def _answers(spec: Format, text: Node, calls: Node | None) -> list[Node]:
    """The turns that hold text, and with `calls`, those that go on to them."""
    endings: dict[str, list[Node]] = {}
    for turn in spec.turns:
        before, after = split_at(turn, "text")
        if "{text}" not in turn or ("{calls}" in turn and calls is None):
            continue
        after = after.lstrip() if isinstance(text, Free) else after  # free text takes the whitespace itself
        between, last = split_at(after, "calls")
        rest = series(calls, template.grammar(last)) if calls and "{calls}" in turn else NOTHING
        endings.setdefault(before, []).append(series(template.grammar(between), rest))
    return [series(template.grammar(before), text, _any_ending(nodes)) for before, nodes in endings.items()]


def _any_ending(endings: list[Node]) -> Node:
    possible = [ending for ending in endings if ending != NOTHING]
    if not possible:
        return NOTHING
    return one_of(*possible) if len(possible) == len(endings) else optional(one_of(*possible))


def _only_calls(spec: Format, calls: Node) -> list[Node]:
    turns = [turn for turn in spec.turns if "{calls}" in turn]
    without_text = [turn for turn in turns if "{text}" not in turn] or [turn.replace("{text}", "") for turn in turns]
    halves = (split_at(turn, "calls") for turn in without_text)
    return [series(template.grammar(before), calls, template.grammar(after)) for before, after in halves]
