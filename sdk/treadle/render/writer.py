"""Renders a conversation with a chat template that may support only part of it.

Templates silently drop calls, results, system turns or lists of parts. So a probe is rendered first, with a unique
tracer string in place of each part, and is repaired until every tracer appears. The repairs are cached by the
conversation's shape.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from treadle.render.draft import DraftMessage, Placeholder, PromptDraft
from treadle.render.repairs import Repairs, apply_repairs, fallback_drafts, fewest_repairs
from treadle.render.templates.jinja import Template
from treadle.render.thinking import ThinkingControl
from treadle.types.request import PastCall
from treadle_parsers import Format
from treadle_types.errors import RequestError

TOOLS_VARIABLES = ("tools", "xml_tools", "available_tools")
TRACER = re.compile(r'(?:\{"cut": "zq\d+)?zq\d+qz')
MISPRINTED = re.compile(r"""["']text["']: ?["']zq|'key': 'zq""")  # parts as data, or arguments as Python
MAX_CACHED_SHAPES = 1024


class ConversationWriter:
    """Renders drafts with one chat template, repairing them where it would drop something."""

    def __init__(self, template: Template, format: Format) -> None:
        self.template, self._format = template, format
        self._tools_variable = next((name for name in TOOLS_VARIABLES if name in template.variables), "tools")
        self._repairs: dict[bytes, Repairs] = {}
        self.thinking = ThinkingControl(template, format, self._render_shortest)
        self._reads_reasoning = "reasoning_content" in template.source or self._shows_reasoning()
        self._may_drop_reasoning = self._reads_reasoning or self._cuts_reasoning()

    def write(self, draft: PromptDraft, variables: Mapping[str, Any], *, to_generate: bool = True) -> str:
        """Returns the prompt's text. Raises `RequestError` if no repair lets the template render it all."""
        if not self._reads_reasoning:
            draft = replace(draft, reasoning_block=self.thinking.block)
        failure = RequestError("the chat template leaves out the tools")
        # Repairs go by a draft's shape. Its content can still fail: a schema that the template cannot print, say.
        for attempt in fallback_drafts(draft, self._format):
            repairs = self._repairs_for(attempt, variables, to_generate)
            try:
                text = self._render(apply_repairs(attempt, repairs, self._format), variables, to_generate)
            except RequestError as error:
                failure = error
                continue
            if all(tool["function"]["name"] in text for tool in attempt.tools):
                return text
        raise failure

    def _render(self, draft: PromptDraft, variables: Mapping[str, Any], to_generate: bool) -> str:
        context = {**variables, "messages": draft.message_dicts(), "add_generation_prompt": to_generate}
        if draft.tools or draft.always_tools:
            context[self._tools_variable] = list(draft.tools)
        return self.template.render(context)

    def _render_shortest(self, variables: Mapping[str, Any]) -> str:
        """Renders the shortest prompt. Returns "" if the template rejects these variables."""
        for tools in ((), (_tool("A tool."),)):
            with contextlib.suppress(RequestError):
                return self._render(PromptDraft((DraftMessage("user", ("Hello",)),), tools), variables, True)
        return ""

    def _shows_reasoning(self) -> bool:
        """Whether the template reads a message's reasoning, at least in the turn under way."""
        question, call = DraftMessage("user", ("?",)), PastCall("call00001", "tool", {})
        answer = (question, DraftMessage("assistant", ("!",), "zq0qz"))
        called = (
            question,
            DraftMessage("assistant", (), "zq0qz", (call,)),
            DraftMessage("tool", ("!",), call_id=call.id),
        )
        for messages in (answer, called):
            with contextlib.suppress(RequestError):
                if "zq0qz" in self._render(PromptDraft(messages), self.thinking.switched_on, False):
                    return True
        return False

    def _cuts_reasoning(self) -> bool:
        """Whether the template cuts a reasoning block off the text of an earlier turn, as DeepSeek-R1's does."""
        question, answer = DraftMessage("user", ("?",)), DraftMessage("assistant", ("zq1qz",), "zq0qz")
        with contextlib.suppress(RequestError):
            draft = PromptDraft((question, answer, question), reasoning_block=self.thinking.block)
            text = self._render(draft, {}, True)
            return TRACER.findall(text) == ["zq1qz"]
        return False

    def _repairs_for(self, draft: PromptDraft, variables: Mapping[str, Any], to_generate: bool) -> Repairs:
        shape = hashlib.sha256(ascii((_shape(draft), variables, to_generate)).encode()).digest()
        if (repairs := self._repairs.get(shape)) is None:
            if len(self._repairs) >= MAX_CACHED_SHAPES:
                self._repairs.clear()
            probe = _Probe(draft, self._format, self._may_drop_reasoning)
            repairs = self._repairs[shape] = self._search(probe, variables, to_generate)
        return repairs

    def _search(self, probe: _Probe, variables: Mapping[str, Any], to_generate: bool) -> Repairs:
        """The fewest repairs with which every tracer of the probe appears. Raises `RequestError` if none do."""
        outcomes: list[tuple[PromptDraft, str]] = []  # most repairs leave a given draft as it is

        def find_problem(draft: PromptDraft) -> str:
            try:
                return probe.find_problem(self._render(draft, variables, to_generate))
            except RequestError as error:
                return str(error)

        def suffice(repairs: Repairs) -> bool:
            draft = apply_repairs(probe.draft, repairs, self._format)
            known = next((outcome for tried, outcome in outcomes if tried == draft), None)
            if known is None:
                outcomes.append((draft, known := find_problem(draft)))
            return not known

        if (repairs := fewest_repairs(suffice)) is None:
            raise RequestError(outcomes[0][1])
        return repairs


def _shape(draft: PromptDraft) -> object:
    return bool(draft.tools), [
        (
            message.role,
            [isinstance(part, Placeholder) and part.kind for part in message.parts],
            [isinstance(call.arguments, str) for call in message.calls],
            bool(message.reasoning),
        )
        for message in draft.messages
    ]


class _Probe:
    """A draft of the same shape, with a tracer for each part but the reasoning that a template may choose to drop."""

    def __init__(self, draft: PromptDraft, format: Format, may_drop_reasoning: bool) -> None:
        self._places: dict[str, str] = {}
        self._media = Counter(p for message in draft.messages for p in message.parts if isinstance(p, Placeholder))
        ids = (format.fit_call_id(f"call{index:05}", "tool", index) for index in itertools.count())
        messages: list[DraftMessage] = []
        unanswered: list[str] = []
        for index, message in enumerate(draft.messages):
            place = f"messages[{index}]"
            parts = tuple(part if isinstance(part, Placeholder) else self._tracer(place) for part in message.parts)
            calls = tuple(PastCall(next(ids), "tool", self._arguments(call, place)) for call in message.calls)
            thought = message.reasoning and ("thought" if may_drop_reasoning else self._tracer(place))
            traced = DraftMessage(message.role, parts, thought, calls)
            if message.role == "tool":
                traced = replace(traced, name="tool", call_id=unanswered.pop(0) if unanswered else next(ids))
            else:
                unanswered = [call.id for call in calls]
            messages.append(traced)
        tools = (_tool(self._tracer("the tools")),) if draft.tools else ()
        self.draft = replace(draft, messages=tuple(messages), tools=tools)

    def find_problem(self, text: str) -> str:
        """Describes what the rendered `text` lost or misprinted. Returns "" if it has every part."""
        found = set(TRACER.findall(text))
        lost = [place for tracer, place in self._places.items() if tracer not in found]
        if any(text.count(placeholder) != count for placeholder, count in self._media.items()):
            lost.append("a picture or a recording")
        if lost:
            return f"the chat template leaves out {lost[0]}"
        return "the chat template prints messages as Python data" if MISPRINTED.search(text) else ""

    def _tracer(self, place: str, start: str = "") -> str:
        tracer = f"{start}zq{len(self._places)}qz"
        self._places[tracer] = place
        return tracer

    def _arguments(self, call: PastCall, place: str) -> Mapping[str, Any] | str:
        place = f"a call in {place}"
        return self._tracer(place, '{"cut": "zq0') if isinstance(call.arguments, str) else {"key": self._tracer(place)}


def _tool(description: str) -> Mapping[str, Any]:
    properties = {"key": {"type": "string", "description": "A key."}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    return {"type": "function", "function": {"name": "tool", "description": description, "parameters": parameters}}
