"""Reduces the schemas of tools that are not strict to the part that a grammar can enforce."""

import json
import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from treadle.structured.validation import json_reader, schema_text
from treadle_engine import GrammarLimits, compiling, enforceable_schema
from treadle_types.errors import SchemaError

log = logging.getLogger("treadle")

_ANY_OBJECT = '{"type": "object"}'


def enforceable_tools(tools: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Return the tools with enforceable schemas. They share a time limit, and each gets at least an equal part."""
    limits, start = GrammarLimits(), time.monotonic()
    enforceable = []
    for tool in tools:
        function = tool["function"]
        if "parameters" in function and not function.get("strict"):
            name, text = function["name"], schema_text(function["parameters"])
            for only_cheap in (False, True):
                seconds = max(start + limits.seconds - time.monotonic(), limits.seconds / len(tools))
                enforced = None
                with suppress(TimeoutError), compiling(replace(limits, seconds=seconds)):
                    enforced = _usable_schema(name, text, only_cheap)
                if enforced:
                    break
            else:
                log.warning("tool %r takes any object: no grammar can hold its schema", name)
            if enforced != text:
                tool = {**tool, "function": {**function, "parameters": json.loads(enforced or _ANY_OBJECT)}}
        enforceable.append(tool)
    return enforceable


@lru_cache(maxsize=2048)
def _usable_schema(name: str, text: str, only_cheap: bool) -> str | None:
    with compiling(limits := GrammarLimits()) as clock:
        if not only_cheap:
            with suppress(SchemaError):
                json_reader(text)
                return text
        try:
            enforceable, left_out = enforceable_schema(text, limits, only_cheap=only_cheap)
            json_reader(enforceable)
        except (SchemaError, RecursionError):
            if clock.left() < 0 and clock.limits.seconds < limits.seconds / 2:
                raise TimeoutError from None  # other tools used up the time, so cache no result
            return None
    if left_out:
        log.warning("tool %r is held to its schema less what is unusable: %.400s", name, ", ".join(left_out))
    return enforceable
