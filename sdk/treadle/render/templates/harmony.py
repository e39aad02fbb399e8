"""gpt-oss checkpoints that have no Jinja template, through openai-harmony."""

import base64
import json
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from datetime import date
from pathlib import Path
from typing import Any

from treadle.render.templates.jinja import one_line
from treadle_engine import Tokenizer
from treadle_types.errors import ModelError, RequestError

ORDINARY_TOKENS = 199_998
VOCABULARY_FOLDER = "TIKTOKEN_ENCODINGS_BASE"
EFFORTS = ("low", "medium", "high")

_environment_lock = threading.Lock()


class HarmonyTemplate:
    """A `Template` that has openai-harmony write the prompt."""

    source = "<|start|>assistant<|channel|>analysis<|message|><|end|>"
    variables = frozenset({"messages", "tools", "reasoning_effort", "model_identity"})

    def __init__(self, tokenizer: Tokenizer) -> None:
        try:
            import openai_harmony
        except ImportError as error:
            raise ModelError("this model's prompts need openai-harmony: pip install 'treadle[harmony]'") from error
        self._library = openai_harmony
        self._encoding = _load_encoding(openai_harmony, tokenizer)

    def render(self, context: Mapping[str, Any]) -> str:
        library, effort = self._library, context.get("reasoning_effort", "medium")
        if effort not in EFFORTS:
            raise RequestError(f"this model's reasoning_effort is one of {', '.join(EFFORTS)}, not {effort!r}")
        try:
            conversation = library.Conversation.from_messages(list(self._messages(context, effort)))
            if context["add_generation_prompt"]:
                ids = self._encoding.render_conversation_for_completion(conversation, library.Role.ASSISTANT)
            else:
                ids = self._encoding.render_conversation(conversation)
        except (TypeError, ValueError, RuntimeError) as error:
            raise RequestError(f"openai-harmony refused the conversation: {one_line(error)}") from error
        return str(self._encoding.decode(ids))

    def _messages(self, context: Mapping[str, Any], effort: str) -> Iterator[Any]:
        library, messages = self._library, context["messages"]
        role, new = library.Role, library.Message.from_role_and_content
        if not all(isinstance(message["content"], str) for message in messages):
            raise TypeError("content must be text")

        system = library.SystemContent.new().with_reasoning_effort(library.ReasoningEffort(effort.capitalize()))
        system = system.with_model_identity(context.get("model_identity", system.model_identity))
        yield new(role.SYSTEM, system.with_conversation_start_date(date.today().isoformat()))

        developer = library.DeveloperContent.new()
        if messages[0]["role"] == "system":
            developer, messages = developer.with_instructions(messages[0]["content"]), messages[1:]
        if functions := [tool["function"] for tool in context.get("tools") or ()]:
            describe = library.ToolDescription.new
            tools = [
                describe(tool["name"], tool.get("description") or "", tool.get("parameters")) for tool in functions
            ]
            developer = developer.with_function_tools(tools)
        if developer.instructions or functions:
            yield new(role.DEVELOPER, developer)

        for message in messages:
            if message["role"] == "assistant":
                yield from self._assistant(message)
            elif message["role"] == "tool":
                author = library.Author.new(role.TOOL, f"functions.{message.get('name', '')}")
                result = library.Message.from_author_and_content(author, message["content"])
                yield result.with_channel("commentary").with_recipient("assistant")
            else:
                yield new(role.USER if message["role"] == "user" else role.DEVELOPER, message["content"])

    def _assistant(self, message: Mapping[str, Any]) -> Iterator[Any]:
        def say(channel: str, text: str) -> Any:
            return self._library.Message.from_role_and_content(self._library.Role.ASSISTANT, text).with_channel(channel)

        calls = [call["function"] for call in message.get("tool_calls", ())]
        if reasoning := message.get("reasoning_content"):
            yield say("analysis", reasoning)
        if message["content"] or not calls:
            yield say("commentary" if calls else "final", message["content"])
        for call in calls:
            arguments = call["arguments"]
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            addressed = say("commentary", text).with_recipient(f"functions.{call['name']}")
            yield addressed.with_content_type("<|constrain|>json")


def _load_encoding(library: Any, tokenizer: Tokenizer) -> Any:
    """Gives the library the checkpoint's own vocabulary, which it would otherwise download from OpenAI."""
    lines = (b"%s %d\n" % (base64.b64encode(tokenizer.token_bytes(rank)), rank) for rank in range(ORDINARY_TOKENS))
    with _environment_lock, tempfile.TemporaryDirectory() as folder:
        Path(folder, "o200k_base.tiktoken").write_bytes(b"".join(lines))
        before = os.environ.get(VOCABULARY_FOLDER)
        os.environ[VOCABULARY_FOLDER] = folder
        try:
            return library.load_harmony_encoding(library.HarmonyEncodingName.HARMONY_GPT_OSS)
        except RuntimeError as error:
            raise ModelError(f"openai-harmony does not accept this model's vocabulary: {one_line(error)}") from error
        finally:
            del os.environ[VOCABULARY_FOLDER]
            if before is not None:
                os.environ[VOCABULARY_FOLDER] = before
