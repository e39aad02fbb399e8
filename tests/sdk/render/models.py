"""Real tokenizers and templates, and conversations to give them."""

import json
import shutil
from functools import cache

from treadle.render import Renderer
from treadle.types.request import Conversation, PastCall, Turn
from treadle_engine.tokenizer import Tokenizer
from treadle_engine.weights.checkpoint import Checkpoint

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MODELS = [SMOLLM2, SMOLLM3, GRANITE, SMOLVLM]

checkpoint = cache(Checkpoint.open)


@cache
def tokenizer(model):
    return Tokenizer.load(checkpoint(model))


@cache
def renderer(model, **options):
    return Renderer(checkpoint(model), tokenizer(model), **options)


@cache
def reference(model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(checkpoint(model).folder)


def folder_with(folder, files, tokenizer_of=SMOLLM2):
    """A checkpoint of these files, with a real tokenizer."""
    shutil.copy(checkpoint(tokenizer_of).folder / "tokenizer.json", folder)
    for name, content in ({"config.json": {"model_type": "llama"}} | files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return Checkpoint.open(folder)


def system(*parts):
    return Turn("system", parts)


def user(*parts):
    return Turn("user", parts)


def assistant(*parts, **fields):
    return Turn("assistant", parts, **fields)


def result(call_id, *parts):
    return Turn("tool", parts, call_id=call_id)


def tool(name="weather", description="The weather in a city.", key="city"):
    parameters = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def call(call_id, city, name="weather"):
    return PastCall(call_id, name, {"city": city})


def render(model, *turns, chat_template=None, format=None, **fields):
    return renderer(model, chat_template=chat_template, format=format).render(Conversation(turns, **fields))


def text(model, *turns, **fields):
    return tokenizer(model).decode(render(model, *turns, **fields).token_ids)


def as_messages(turns):
    """For libraries that take OpenAI-style messages."""
    messages = []
    for turn in turns:
        message = {"role": turn.role, "content": "\n".join(turn.parts)}
        if turn.calls:
            message["tool_calls"] = [
                {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
                for c in turn.calls
            ]
        if turn.call_id:
            message["tool_call_id"] = turn.call_id
        messages.append(message)
    return messages
