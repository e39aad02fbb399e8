"""Renders a conversation to token ids and media."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle.render.draft import DraftMessage, Placeholder, PromptDraft
from treadle.render.escaping import ESCAPE_MARK, ControlTokenEscaper, escape_word, random_word
from treadle.render.length import check_length_early, context_length_error, strings_in
from treadle.render.media.layout import MediaLayout
from treadle.render.media.placing import MediaPlacer
from treadle.render.media.processor_options import parse_processor_options
from treadle.render.prompt import Prompt
from treadle.render.templates.discovery import find_templates
from treadle.render.thinking import ThinkingChoice
from treadle.render.turns import escape_turns, read_parts, results_in_call_order
from treadle.render.writer import ConversationWriter
from treadle.types.request import Conversation
from treadle_engine import Checkpoint, Tokenizer
from treadle_multimodal import MediaPolicy, Preprocessor, preprocessor_for
from treadle_parsers import Format, detect, get_format
from treadle_types.errors import ModelError, RequestError

RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
CONTINUE_MARK = random_word()  # shows where a message that is to be continued ends


class Renderer:
    """Renders conversations for one model. It is thread-safe.

    A model with no chat template fails in `render`, not in the constructor, since it can still complete text.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer | None,
        *,
        chat_template: str | Path | None = None,
        format: str | Format | None = None,
        max_context: int | None = None,
        media_policy: MediaPolicy | None = None,
        preprocessor: Preprocessor | None = None,
    ) -> None:
        self._name, self._tokenizer = checkpoint.name, tokenizer
        self._context, self._policy = max_context or sys.maxsize, media_policy or MediaPolicy()
        self.preprocessor = preprocessor or preprocessor_for(checkpoint.json) or Preprocessor(checkpoint.json)
        # Whether transformers' own module could take pictures.
        self._has_fallback_vision = preprocessor is None and bool(checkpoint.config.get("vision_config"))
        templates, self._chat_error = [], f"{checkpoint.name} has no tokenizer, so it takes only token ids"
        try:
            if tokenizer is not None:
                templates = find_templates(checkpoint, tokenizer, chat_template)
        except ModelError as error:
            if chat_template is not None:
                raise
            self._chat_error = str(error)
        if format in (None, "auto", "hf"):
            response_template = checkpoint.json("tokenizer_config.json").get("response_template")
            format = detect(templates[-1].source if templates else "", response_template)
        self.format = format if isinstance(format, Format) else get_format(format or "hermes")
        self._writers = [ConversationWriter(template, self.format) for template in templates]

    @property
    def reads_effort(self) -> bool:
        """Whether the model has a `reasoning_effort` of its own."""
        return any(writer.thinking.effort_variable for writer in self._writers)

    @property
    def thinks(self) -> bool | None:
        """False if the model cannot think, True if it always does, and None if the caller may choose."""
        return self._writers[0].thinking.fixed_value if self._writers else False

    @cached_property
    def _escaper(self) -> ControlTokenEscaper:
        assert self._tokenizer is not None
        return ControlTokenEscaper(self._tokenizer, self.format.markers)

    def render(self, conversation: Conversation, limit: int | None = None) -> Prompt:
        """Renders a conversation to a prompt of at most `limit` tokens, by default the model's context.

        It reads the conversation's files and URLs, but decodes no picture. Raises `RequestError` for a conversation
        that the template cannot write, `ContextLengthError`, `MediaError`, or `ModelError` if the model cannot chat.
        """
        if not self._writers:
            raise ModelError(self._chat_error)
        writer = self._writers[-1 if conversation.tools else 0]
        limit = limit or self._context
        options = parse_processor_options(conversation.mm_processor_kwargs)
        layout = MediaLayout(
            self._name, self.preprocessor, self._policy, options, self._encode_text, self._has_fallback_vision
        )
        items = sum(not isinstance(part, str) for turn in conversation.turns for part in turn.parts)
        placer = MediaPlacer(layout, self._context, limit, items)
        try:
            draft = self._draft(conversation, placer, limit)
            choice = writer.thinking.choose(conversation, self._variables(conversation.template_kwargs, writer))
        except RecursionError:
            raise RequestError("a tool, a call or a template argument is nested too deeply") from None
        if choice.overruled_flag:
            draft = draft.with_messages(_without_flag(message, choice.overruled_flag) for message in draft.messages)
        if conversation.continue_final_message:
            text, thinking = self._render_continuation(writer, draft, choice)
            starts_in_reasoning = thinking
        else:
            text = writer.write(draft, choice.variables)
            text, thinking, starts_in_reasoning = writer.thinking.finish_prompt(text, choice)
        if len(text) > limit:
            check_length_early([text.replace(ESCAPE_MARK, "")], limit, self._escaper.encode)
        token_ids = self._escaper.encode(placer.expand(text))
        if len(token_ids) > limit:
            raise context_length_error(len(token_ids), limit)
        located = placer.locate(token_ids, self._escaper.ids)
        placed = [(plan, item.positions) for plan, item in located]
        axes = self.preprocessor.rope_positions(len(token_ids), placed) if placed else None
        return Prompt(token_ids, [item for _, item in located], thinking, starts_in_reasoning, axes, layout.notices)

    def _encode_text(self, text: str) -> list[int]:
        return self._escaper.encode(self._escaper.text(text))

    def _variables(self, given: Mapping[str, Any], writer: ConversationWriter) -> dict[str, Any]:
        for name in given:
            if name in RESERVED_VARIABLES:
                raise RequestError(f"chat_template_kwargs cannot set {name!r}, which comes from the request")
            if name not in writer.template.variables and name != "enable_thinking":
                raise RequestError(f"the chat template of {self._name} does not read {name!r:.60}")
        return {name: self._escaper.data(value) for name, value in given.items()}

    def _draft(self, conversation: Conversation, placer: MediaPlacer, limit: int) -> PromptDraft:
        if not conversation.turns:
            raise RequestError("there are no messages")
        if len(conversation.turns) > limit:
            raise context_length_error(len(conversation.turns), limit, "at least ")
        turns = results_in_call_order(conversation.turns)
        parts = [read_parts(turn, placer) for turn in turns]
        arguments = [call.arguments for turn in turns for call in turn.calls]
        texts = strings_in([parts, arguments, conversation.tools, conversation.template_kwargs])
        check_length_early(texts, limit, self._escaper.encode)
        messages = escape_turns(turns, parts, self._escaper, self.format)
        return PromptDraft(tuple(messages), tuple(self._escaper.data(conversation.tools)))

    def _render_continuation(
        self, writer: ConversationWriter, draft: PromptDraft, choice: ThinkingChoice
    ) -> tuple[str, bool]:
        """The prompt up to the end of the final message, and whether that is inside reasoning."""
        *earlier, final = draft.messages
        if final.calls or (final.parts and isinstance(final.parts[-1], Placeholder)):
            raise RequestError("continue_final_message needs a final message that ends in text")
        if earlier and (reasoning := self._unfinished_reasoning(final)) is not None:
            text = writer.write(draft.with_messages(earlier), choice.variables | writer.thinking.switched_on)
            return writer.thinking.reopen(text, reasoning), True
        *before, last = final.parts or ("",)
        final = replace(final, parts=(*before, f"{last}{CONTINUE_MARK} "))
        marked = writer.write(draft.with_messages([*earlier, final]), choice.variables, to_generate=False)
        text, cut, after = marked.rpartition(CONTINUE_MARK)
        if not cut:
            raise RequestError("continue_final_message cannot be honoured: the chat template changes that message")
        # A template that trims messages taught its model that none ends in a space.
        return text if after.startswith(" ") else text.rstrip(), False

    def _unfinished_reasoning(self, final: DraftMessage) -> str | None:
        opener, closer = self.format.reasoning_opener, self.format.reasoning_closer
        if final.role != "assistant" or not opener:
            return None
        if final.reasoning:
            return None if final.parts else final.reasoning
        text = final.text.lstrip()
        return text.removeprefix(opener) if text.startswith(opener) and closer not in text else None


def _without_flag(message: DraftMessage, flag: str) -> DraftMessage:
    parts = (part.replace(flag, escape_word(flag)) if flag in part else part for part in message.parts)
    return replace(message, parts=tuple(parts))
