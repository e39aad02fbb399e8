"""Makes a format from a `response_template`, transformers' description of a model's output."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from treadle_parsers.encodings.bare_keys import BareKeys
from treadle_parsers.encodings.base import Encoding
from treadle_parsers.encodings.json_objects import JsonCall, JsonObject
from treadle_parsers.encodings.keywords import Keywords
from treadle_parsers.encodings.tags import Tags
from treadle_parsers.spec import Calls, Format
from treadle_parsers.syntax.schema import as_mapping

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_TOKEN = re.compile(r"(\(\?P?<\w+>|\(\?:|\\.|\[\^?(?:\\.|[^\]\\])*\]|.)(?:([*+?]|\{[\d,]+\})[?+]?)?", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_MAX_ALTERNATIVES = 32


class UnsupportedTemplate(ValueError):
    """The template says something that a format cannot."""


def from_response_template(description: Mapping[str, Any]) -> Format:
    """Builds the format. Raises `UnsupportedTemplate` for a feature that no format can express."""
    if description.get("version", 1) != 1:
        raise UnsupportedTemplate(f"version {description['version']!r}")
    fields = {name: as_mapping(field) for name, field in as_mapping(description.get("fields")).items()}
    if unknown := sorted(fields.keys() - {*_REASONING_FIELDS, "content", "tool_calls"}):
        raise UnsupportedTemplate(f"the field {unknown[0]!r}")
    reasoning = tuple(
        opener + "{text}" + closer
        for name in _REASONING_FIELDS
        if name in fields
        for opener in _anchors(fields[name], "open")
        for closer in _anchors(fields[name], "close")
    )
    content = fields.get("content", {})
    openers, closers = _anchors(content, "open"), _anchors(content, "close")
    closer = closers[0] if openers[0] else ""  # the closers of unopened content only end the turn
    turns = [opener + "{text}" + closer for opener in openers]
    return Format(
        "hf",
        _calls(fields["tool_calls"]) if "tool_calls" in fields else (),
        reasoning=reasoning,
        turns=(*turns, *(turn + "{calls}" for turn in turns), "{calls}"),
        ignored=tuple(filter(str.strip, closers)),
    )


def _calls(field: Mapping[str, Any]) -> tuple[Calls, ...]:
    transform = as_mapping(field.get("transform"))
    function = transform.get("function", transform)
    name, arguments = (str(as_mapping(function).get(part, "")).strip("{}") for part in ("name", "arguments"))
    kind, options = field.get("content", "text"), as_mapping(field.get("content_args"))
    closer = _anchors(field, "close")[0]
    styles = []
    for opener in _anchors(field, "open", {name: "{name}"}):
        if kind == "python-call-list":
            block = opener + "[{calls}]" + closer
            styles.append(Calls("{name}({arguments})", Keywords(), block=block, between=", ", bare=not opener))
        elif "{name}" in opener:
            styles.append(Calls(opener + "{arguments}" + closer, _encoding(kind, options, closer)))
        elif kind == "json" and not options.keys() & {"string_delims", "unquoted_keys"}:
            keys = name.removeprefix("content."), arguments.removeprefix("content.")
            call = JsonCall(keys[0], (keys[1],)) if all(keys) else JsonCall()
            if field.get("transform_each"):
                styles.append(Calls("{arguments}", call, block=opener + "[{calls}]" + closer, between=", "))
            else:
                styles.append(Calls(opener + "{arguments}" + closer, call))
        else:
            raise UnsupportedTemplate(f"calls of content {kind!r} whose name is not in their opener")
    return tuple(styles)


def _encoding(kind: str, options: Mapping[str, Any], closer: str) -> Encoding:
    if kind == "json":
        quotes = options.get("string_delims")
        if quotes and (len(quotes) > 1 or quotes[0][0] != quotes[0][1]):
            raise UnsupportedTemplate("strings with several delimiters")
        return BareKeys(quotes[0][0]) if quotes else JsonObject()
    if kind != "xml-inline" or options.get("merge_duplicates") or not closer.strip():
        raise UnsupportedTemplate(f"arguments of content {kind!r}")
    value_parsers = as_mapping(options.get("value_parser_by"))
    groups = {"key": "{key}", "value": "{value}", value_parsers.get("group", ""): "{type}"}
    before, value, after = _templates(options.get("tag_pattern", ""), groups)[0].partition("{value}")
    if not value or "{key}" not in before or not after.strip():
        raise UnsupportedTemplate("a tag_pattern that is not a key and then a closed value")
    tag = before.rstrip() + value + after.lstrip()
    if not value_parsers:
        return Tags(tag, framed=before != before.rstrip())
    parsers = as_mapping(value_parsers.get("parsers"))
    words = {as_mapping(parser).get("name", "text"): word for word, parser in parsers.items()}
    if "text" not in words:
        raise UnsupportedTemplate("a value_parser_by that names no word for strings")
    return Tags(tag, string_type=words["text"], json_type=words.get("json", ""))


def _anchors(field: Mapping[str, Any], side: str, groups: Mapping[str, str] | None = None) -> list[str]:
    """A field's openers or closers as templates."""
    if side + "_pattern" in field:
        return [text if text.strip() else "" for text in _templates(field[side + "_pattern"], groups or {})]
    literals = field.get(side) or ""
    return [literals] if isinstance(literals, str) else list(literals)


def _templates(pattern: str, groups: Mapping[str, str]) -> list[str]:
    """The templates that a simple regex stands for: one for each way through its alternatives and optional parts."""
    tokens = _TOKEN.findall(pattern)[::-1]

    def alternatives(inside_field: bool) -> tuple[list[str], str]:
        done, current = list[str](), [""]
        while tokens:
            token, repeat = tokens.pop()
            if token == ")":
                return done + current, repeat
            if token == "|":
                done, current = done + current, [""]
                continue
            if token.startswith("("):
                field = groups.get(token.lstrip("(?P<").rstrip(">")) if token.endswith(">") else None
                inner, repeat = alternatives(inside_field or bool(field))
                options = [field] if field else inner
            else:
                options = [""] if inside_field else [_literal(token, repeat)]
                repeat = repeat if repeat == "?" else ""
            if repeat not in ("", "?") and not inside_field:
                raise UnsupportedTemplate(f"the pattern {pattern!r}")
            current = list(dict.fromkeys(a + b for a in current for b in options + [""] * (repeat == "?")))
            if len(done + current) > _MAX_ALTERNATIVES:
                raise UnsupportedTemplate(f"the pattern {pattern!r}")
        return done + current, ""

    return list(dict.fromkeys(text.strip("\0").replace("\0", "\n") for text in alternatives(False)[0]))


def _literal(token: str, repeat: str) -> str:
    """The template for one character or class. Optional whitespace is NUL until its place is known."""
    if token == r"\s" or (token in (r"\n", "\n", " ") and repeat in ("*", "+")):
        return " " if repeat in ("", "+") and token in (r"\s", " ") else "\0"
    if token in ("^", "$", r"\A", r"\Z"):
        return ""
    if repeat in ("*", "+") and token in (r"\d", "[0-9]"):
        return "{index}"
    if repeat in ("*", "+") and token == r"\w":
        return "{=json}"
    is_escape = token.startswith("\\") and (token[1] in _ESCAPES or not token[1].isalnum())
    if repeat not in ("", "?") or token in (".", "?") or (len(token) > 1 and not is_escape):
        raise UnsupportedTemplate(f"{token + repeat!r} in a pattern")
    return _ESCAPES.get(token[1], token[1]) if is_escape else token
