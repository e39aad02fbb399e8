"""Maps `thinking` and `reasoning_effort` to the variables that a template reads."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from treadle.render.draft import segments_text
from treadle.render.templates.jinja import Template
from treadle.types.request import Conversation
from treadle_parsers import Format
from treadle_types.errors import RequestError

# A variable, with its values for on and off. A template's switch is the first that changes its prompt.
SWITCHES: tuple[tuple[str, Any, Any], ...] = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning", True, False),
    ("disable_reasoning", False, True),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_budget", -1, 0),
    ("reasoning_effort", "high", "no_think"),
    ("reasoning_effort", "high", "none"),
)
EFFORT_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
TAIL_CHARACTERS = 200  # characters at the end of a prompt that show whether reasoning is open


@dataclass(frozen=True, slots=True)
class ThinkingChoice:
    """Whether the model thinks in one request, and the template variables that say so."""

    variables: dict[str, Any]  # the caller's own, and those that the choice sets
    on: bool
    overruled_flag: str = ""  # a word in the messages by which the template would undo the choice


class ThinkingControl:
    """Finds how a template turns reasoning on and off, by rendering a short prompt with each known switch."""

    def __init__(self, template: Template, format: Format, render_probe: Callable[[Mapping[str, Any]], str]) -> None:
        self._template, self._format, self._render_probe = template, format, render_probe
        self._switch = next((switch for switch in SWITCHES if self._switch_works(*switch)), None)
        self.switched_on = {self._switch[0]: self._switch[1]} if self._switch else {}
        self.effort_variable = next((name for name in EFFORT_VARIABLES if name in template.variables), None)
        default_prompt, opener, closer = render_probe({}), format.reasoning_opener, format.reasoning_closer
        self._opened = format.opens_reasoning(default_prompt)
        # Some templates write the closer alone. It says nothing where it ends any message, as gpt-oss's does.
        empty_block = re.escape(opener) + r"\s*" + re.escape(closer) if format.after_reasoning else re.escape(closer)
        self._closed = re.compile(rf"{empty_block}(\s*)\Z" if opener else "(?!)")
        opening, _, closing = segments_text(format.write_reasoning("\0")).partition("\0")
        if self._switch:
            switched_off = render_probe({self._switch[0]: self._switch[2]})
            self._by_default = default_prompt != switched_off
            if empty := self._closed.search(switched_off):  # it shows what the model puts after its reasoning
                closing = closing.rstrip() + empty[1]
        else:
            # A template that only cuts past reasoning off at the closer leaves it to the model to open a block.
            cuts = opener and re.search(empty_block, template.source) and not self._closed.search(default_prompt)
            opens = self._opened or (opener and opener in template.source)
            self._by_default = bool(opens or cuts or self.effort_variable)
        self.block = opening, closing  # what the model writes around its reasoning

    @property
    def fixed_value(self) -> bool | None:
        """False if the model cannot think, True if it cannot be kept from it, and None if the caller may choose."""
        if self._switch is None and not self._by_default:
            return False
        return True if self._switch is None and self.effort_variable and not self._opened else None

    def _switch_works(self, name: str, on: Any, off: Any) -> bool:
        if name not in self._template.variables:
            return False
        if isinstance(off, str) and not self._quotes(off):
            return False  # the template would print this value, not act on it
        prompts = {self._render_probe({name: on}), self._render_probe({name: off})}
        return len(prompts) == 2 and all(prompts)

    def _quotes(self, word: str) -> bool:
        return f"'{word}'" in self._template.source or f'"{word}"' in self._template.source

    @cached_property
    def _known_efforts(self) -> list[str]:
        """The efforts that the template has, in order. Empty if it does not show which those are."""

        def prompt(effort: str) -> str:
            return self._render_probe({**self.switched_on, str(self.effort_variable): effort})

        prompts, unknown = {effort: prompt(effort) for effort in EFFORTS}, prompt("unheard of")
        switched_off = self._render_probe({self._switch[0]: self._switch[2]}) if self._switch else ""
        if unknown in ("", switched_off):  # it rejects other words, or stops thinking for them
            return [effort for effort in EFFORTS if prompts[effort] not in ("", unknown)]
        # It takes other words for its default. Unless it names that level, a word may well be nearest to it.
        named = [effort for effort in EFFORTS if self._quotes(effort)]
        return named if any(prompts[effort] == unknown for effort in named) else []

    def _nearest_effort(self, effort: str) -> str:
        """The template's effort that is nearest to this one, and of two the higher."""
        if effort not in EFFORTS:
            return effort
        wanted = EFFORTS.index(effort)
        return min(reversed(self._known_efforts), key=lambda known: abs(EFFORTS.index(known) - wanted), default=effort)

    def choose(self, conversation: Conversation, variables: Mapping[str, Any]) -> ThinkingChoice:
        """Resolves a request's thinking options. Raises `RequestError` if they conflict or cannot be honoured."""
        variables, effort = dict(variables), conversation.reasoning_effort
        requested = {
            "thinking": conversation.thinking,
            "reasoning_effort": None if effort is None else effort != "none",
        }
        # Clients send this one to every model. It stands for the template's switch, unless it has another use there.
        enabled, switch_name = variables.get("enable_thinking"), self._switch and self._switch[0]
        if switch_name == "enable_thinking" or "enable_thinking" not in self._template.variables:
            variables.pop("enable_thinking", None)
            requested["enable_thinking"] = None if enabled is None else bool(enabled)
        requested = {name: value for name, value in requested.items() if value is not None}
        if len(set(requested.values())) > 1:
            raise RequestError(f"{' and '.join(requested)} disagree on whether the model should think")
        wanted = next(iter(requested.values()), None)

        if effort is not None and effort != "none":
            if self.effort_variable is None:
                raise RequestError("this model has no reasoning_effort; use thinking=True or a budget of tokens")
            variables.setdefault(self.effort_variable, self._nearest_effort(effort))
        if self._switch is None:
            return ThinkingChoice(variables, self._without_switch(wanted, requested, enabled is False))

        name, on, off = self._switch
        if wanted is not None and (variables.setdefault(name, on if wanted else off) != off) != wanted:
            raise RequestError(f"{' and '.join(requested)} and the template's {name} disagree")
        has_flags = wanted is not None and "/no_think" in self._template.source
        flag = ("/no_think" if wanted else "/think") if has_flags else ""
        return ThinkingChoice(variables, variables[name] != off if name in variables else self._by_default, flag)

    def _without_switch(self, wanted: bool | None, asked_by: Mapping[str, Any], lenient: bool) -> bool:
        if wanted and not self._by_default:
            raise RequestError(f"this model does not think, so {' and '.join(asked_by)} cannot be honoured")
        if wanted is False and self.effort_variable and not self._opened:
            if not lenient:
                raise RequestError("this model always thinks; in place of thinking=False use a low reasoning_effort")
            return True
        return self._by_default if wanted is None else wanted

    def finish_prompt(self, text: str, choice: ThinkingChoice) -> tuple[str, bool, bool]:
        """Returns the final prompt, whether the model may think after it, and whether it ends inside reasoning."""
        opened = self._format.opens_reasoning(text[-TAIL_CHARACTERS:])
        closed = bool(self._closed.search(text[-TAIL_CHARACTERS:]))
        if choice.on:
            return text, not closed, opened
        # With no switch, a model is kept from thinking by an empty, closed reasoning block.
        if opened:
            text += self.block[1]
        elif self._switch is None and self._by_default and not closed:
            text += "".join(self.block)
        return text, False, False

    def reopen(self, text: str, reasoning: str) -> str:
        """A prompt that goes on from unfinished `reasoning`."""
        if not self._format.opens_reasoning(text[-TAIL_CHARACTERS:]):
            text += self.block[0]
        return text + (reasoning.removeprefix("\n") if text.endswith("\n") else reasoning)
