"""Pieces of the OpenAPI description that the protocols share. They describe bodies; they do not check them."""

from typing import Any

Schema = dict[str, Any]

STRING: Schema = {"type": "string"}
BOOLEAN: Schema = {"type": "boolean"}
INTEGER: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
OBJECT: Schema = {"type": "object"}


def record(*required: str, **properties: Schema) -> Schema:
    return {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})


def list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def either(*options: Schema) -> Schema:
    return {"anyOf": list(options)}


def word(*words: str) -> Schema:
    return {"type": "string", "enum": list(words)}


def tagged(kind: str, /, *required: str, **properties: Schema) -> Schema:
    return record("type", *required, type=word(kind), **properties)


EFFORT = word("none", "minimal", "low", "medium", "high", "xhigh", "max")
SAMPLING: dict[str, Schema] = {
    "model": STRING,
    "stream": BOOLEAN,
    **dict.fromkeys(("temperature", "top_p", "min_p"), NUMBER),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "repetition_penalty"), NUMBER),
    **dict.fromkeys(("top_k", "seed", "min_tokens", "truncate_prompt_tokens", "priority"), INTEGER),
    **dict.fromkeys(("ignore_eos", "skip_special_tokens"), BOOLEAN),
    "stop": either(STRING, list_of(STRING)),
    "stop_token_ids": list_of(INTEGER),
    "bad_words": list_of(STRING),
    "logit_bias": {"type": "object", "additionalProperties": NUMBER},
    "structured_outputs": record(
        json=OBJECT, json_object=BOOLEAN, regex=STRING, choice=list_of(STRING), grammar=STRING
    ),
}
PROMPTING: dict[str, Schema] = {"show_schema": BOOLEAN, "chat_template_kwargs": OBJECT, "mm_processor_kwargs": OBJECT}
COMPLETING: dict[str, Schema] = {
    "n": INTEGER,
    "max_tokens": INTEGER,
    "stream_options": record(include_usage=BOOLEAN),
    "response_format": either(
        tagged("text"),
        tagged("json_object"),
        tagged("json_schema", "json_schema", json_schema=record(name=STRING, description=STRING, schema=OBJECT)),
    ),
}
FUNCTION: dict[str, Schema] = {"name": STRING, "description": STRING, "parameters": OBJECT, "strict": BOOLEAN}
