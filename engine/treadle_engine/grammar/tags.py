"""Structural tags, in xgrammar's JSON form and its older one, as a grammar tree."""

import json
from collections.abc import Callable
from typing import Any

from treadle_types.errors import SchemaError
from treadle_types.grammar import Free, GrammarText, Json, Marker, Node, OneOf, Regex, Repeat, Series

_COUNTS = {"optional": (0, 1), "star": (0, None), "plus": (1, None)}
_REQUIRED = object()


def read(tag: Any, token_text: Callable[[int], str]) -> Node:
    """Converts a parsed structural tag to a grammar tree. `token_text` spells a token id."""
    fields = _Fields(tag, token_text)
    fields.take("type", str, "")
    if "structures" in fields.left:
        tags = [_Fields(item, token_text).left for item in fields.take("structures", list)]
        tags = [{"content": {"type": "json_schema", "json_schema": tag.pop("schema", {})}, **tag} for tag in tags]
        inner = {"type": "triggered_tags", "triggers": fields.take("triggers", list), "tags": tags}
    else:
        inner = fields.take("format", dict)
    return fields.finish(fields.inner(inner, ()))


class _Fields:
    """One format. Each field is taken as it is honoured, and any that is left is refused."""

    def __init__(self, raw: Any, token_text: Callable[[int], str]) -> None:
        if not isinstance(raw, dict):
            raise SchemaError(f"a structural tag's format must be an object, not {json.dumps(raw)[:60]}")
        self.left, self._token_text = dict(raw), token_text

    def take(self, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
        value = self.left.pop(name, None)
        if value is None and default is not _REQUIRED:
            return default
        if not isinstance(value, kind):
            raise SchemaError(f"the structural tag's {name!r} is missing or of the wrong type")
        return value

    def finish(self, node: Node) -> Node:
        for name, value in self.left.items():
            if value not in (None, []) and value is not False:
                raise SchemaError(f"the structural tag's {name[:60]!r} is not supported")
        return node

    def inner(self, raw: Any, ends: tuple[str, ...]) -> Node:
        """`ends` close the enclosing tag, so free text must not hold them."""
        fields = _Fields(raw, self._token_text)
        return fields.finish(fields._node(fields.take("type", str, "tag"), ends))

    def _text(self, value: Any) -> str:
        value = value.get("token") if isinstance(value, dict) else value
        if not isinstance(value, (str, int)):
            raise SchemaError(f"a structural tag's marker must be text or a token, not {json.dumps(value)[:60]}")
        return value if isinstance(value, str) else self._token_text(value)

    def _texts(self, name: str, default: Any = _REQUIRED) -> tuple[str, ...]:
        return tuple(map(self._text, self.take(name, list, default)))

    def _node(self, kind: str, ends: tuple[str, ...]) -> Node:
        take = self.take
        match kind:
            case "const_string":
                return Marker(take("value", str))
            case "token":
                return Marker(self._text(take("token", (str, int))))
            case "json_schema":
                if (style := take("style", str, "json")) != "json":
                    raise SchemaError(f"the structural tag's style {style[:60]!r} is not supported")
                return Json(json.dumps(take("json_schema", (dict, bool))))
            case "any_text":
                maximum = take("max_chars", int, None)
                return Free(
                    self._texts("excludes", []) + ends, () if maximum is None else (f"[^]{{0,{max(maximum, 0)}}}",)
                )
            case "regex":
                return Regex(take("pattern", str))
            case "grammar":
                return GrammarText(take("grammar", str), "lark" if take("syntax", str, "") == "lark" else "ebnf")
            case "sequence" | "or":
                elements = tuple(self.inner(element, ends) for element in take("elements", list))
                return OneOf(elements) if kind == "or" else Series(elements)
            case "optional" | "star" | "plus" | "repeat":
                minimum, maximum = _COUNTS.get(kind) or (take("min", int), take("max", int))
                return Repeat(self.inner(take("content", dict), ends), minimum, None if maximum == -1 else maximum)
            case "tag":
                begin, end = self._text(take("begin", (str, dict))), take("end", (str, list, dict))
                closers = tuple(map(self._text, end if isinstance(end, list) else [end]))
                content = self.inner(take("content", dict), closers)
                return Series((Marker(begin), content, OneOf(tuple(map(Marker, closers)))))
            case "tags_with_separator":
                tag = OneOf(tuple(self.inner(raw, ends) for raw in take("tags", list)))
                further = Repeat(Series((Marker(take("separator", str)), tag)), 0, self._max_further_tags())
                return Repeat(Series((tag, further)), int(take("at_least_one", bool, False)), 1)
            case "triggered_tags":
                return self._triggered("triggers", "excludes", ends)
            case "token_triggered_tags":
                return self._triggered("trigger_tokens", "exclude_tokens", ends)
            case "dispatch" | "token_dispatch":
                return self._dispatch("excludes" if kind == "dispatch" else "exclude_tokens", ends)
        raise SchemaError(f"the structural tag format {kind[:60]!r} is not supported")

    def _max_further_tags(self) -> int | None:
        return 0 if self.take("stop_after_first", bool, False) else None

    def _triggered(self, triggers_field: str, excludes_field: str, ends: tuple[str, ...]) -> Node:
        triggers, raws = self._texts(triggers_field), self.take("tags", list)
        tag = OneOf(tuple(self.inner(raw, ends) for raw in raws))
        if not all(self._text(raw.get("begin")).startswith(triggers) for raw in raws):
            raise SchemaError("each of a structural tag's tags must begin with one of its triggers")
        free = Free(triggers + self._texts(excludes_field, []) + ends)
        is_single = self._max_further_tags() == 0
        onward = tag if is_single else Series((tag, free, Repeat(Series((tag, free)))))
        return onward if self.take("at_least_one", bool, False) else Series((free, Repeat(onward, 0, 1)))

    def _dispatch(self, excludes_field: str, ends: tuple[str, ...]) -> Node:
        rules = self.take("rules", list)
        if not all(isinstance(rule, list) and len(rule) == 2 for rule in rules):
            raise SchemaError("each of a structural tag's rules must be a trigger and a format")
        free = Free(tuple(self._text(rule[0]) for rule in rules) + self._texts(excludes_field, []) + ends)
        tag = OneOf(tuple(Series((Marker(self._text(start)), self.inner(raw, ends))) for start, raw in rules))
        return Series((free, Repeat(Series((tag, free))) if self.take("loop", bool, True) else Repeat(tag, 0, 1)))
