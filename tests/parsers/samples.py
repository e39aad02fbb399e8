"""Random tools, values and walks of a grammar."""

import json
import re

from tests.parsers.helpers import tool
from treadle_parsers import BareKeys, Tags
from treadle_parsers.syntax.template import plain_text, split_at
from treadle_types.grammar import Free, Json, Marker, OneOf, Regex, Repeat, Series, Text

NASTY = [
    *("", " ", "\n", "\n\n", "\t", "\r\n", "007", "12", "-1.5", "true", "None", "null", "[1]", '{"a": 1}', "word"),
    *('"', "'", "\\", "\\n", "\\u00e9", "<", ">", "</", "&amp;", "]]>", "<![CDATA[", ")", "]", "}", ",", ";", "="),
    *("é", "潮汐", "🌊", "\u2028", "\x01", "```", "<item>", "</think>", "<think>", "<tool_call>", "</tool_call>"),
]
KEYS = ["city", "from", "item", "Zone", "a_b", "max-len", "name", "arguments", "größe", "x.y"]


def nasty_text(format, rng):
    """Text full of markers, without the one that would end it as an argument."""
    encoding = format.calls[0].arguments
    text = "".join(rng.choice(rng.choice([NASTY, NASTY, format.markers or NASTY])) for _ in range(rng.randrange(5)))
    if isinstance(encoding, Tags) and not encoding.cdata:
        closer = plain_text(split_at(encoding.tag, "value")[1]).strip()
    else:
        closer = encoding.quote if isinstance(encoding, BareKeys) else getattr(encoding, "prefix", "\0")
    return text if closer not in text else nasty_text(format, rng)


def random_schema(rng, definitions, depth=0):
    kind = rng.choice(
        ["string", "string", "integer", "number", "boolean", "enum", "nullable", "ref", "array", "object"]
    )
    if kind == "enum":
        return {"enum": ["1", "two words", "true"]}
    if kind == "nullable":
        return {"anyOf": [{"type": "integer", "minimum": -99, "maximum": 99}, {"type": "null"}]}
    if kind in ("ref", "array", "object") and depth >= 3:
        return {"type": "string"}
    if kind == "ref":
        target = random_schema(rng, definitions, depth + 1)
        definitions[name := f"d{len(definitions)}"] = target
        return {"$ref": f"#/$defs/{name}"}
    if kind == "array":
        return {"type": "array", "items": random_schema(rng, definitions, depth + 1), "maxItems": 3}
    if kind == "object":
        return random_object(rng, definitions, depth + 1)
    return {"type": kind}


def random_object(rng, definitions, depth):
    properties = {key: random_schema(rng, definitions, depth) for key in rng.sample(KEYS, rng.randrange(5))}
    required = [
        key
        for key, schema in properties.items()
        if rng.random() < 0.5 or "anyOf" in resolve(schema, {"$defs": definitions})
    ]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def random_tool(name, rng):
    definitions = {}
    parameters = random_object(rng, definitions, 0)
    return tool(name, **parameters, **{"$defs": definitions})


def resolve(schema, root):
    while "$ref" in schema:
        path, schema = schema["$ref"].split("/")[1:], root
        for step in path:
            schema = schema[step]
    return schema


def random_value(schema, root, rng, text):
    schema = resolve(schema, root)
    if "anyOf" in schema:
        return random_value(rng.choice(schema["anyOf"]), root, rng, text)
    if "enum" in schema or "const" in schema:
        return rng.choice(schema.get("enum") or [schema["const"]])
    match schema["type"]:
        case "array":
            return [random_value(schema["items"], root, rng, text) for _ in range(rng.randrange(4))]
        case "object":
            chosen = [key for key in schema["properties"] if key in schema["required"] or rng.random() < 0.6]
            return {key: random_value(schema["properties"][key], root, rng, text) for key in chosen}
        case "string":
            return text()
    numbers = {"integer": rng.randrange(-99, 99), "number": rng.randrange(-999, 999) / 8}
    return {**numbers, "boolean": rng.random() < 0.5, "null": None}[schema["type"]]


def walk(node, rng, text):
    """A random text of a grammar tree."""
    match node:
        case Text() | Marker():
            return node.text
        case Series():
            return "".join(walk(part, rng, text) for part in node.parts)
        case OneOf():
            return walk(rng.choice(node.options), rng, text)
        case Repeat():
            times = rng.randint(node.minimum, node.minimum + 2 if node.maximum is None else node.maximum)
            return "".join(walk(node.part, rng, text) for _ in range(times))
        case Regex():
            return rng.choice([word for word in ("7", "\n", "\n\n", "k3Xw9Qa7m") if re.fullmatch(node.pattern, word)])
        case Json():
            schema = json.loads(node.schema)
            return json.dumps(random_value(schema, schema, rng, text), ensure_ascii=False)
        case Free():
            # A pattern may ask for some text anywhere, which chance would never give.
            wanted = [re.fullmatch(r"\[\\s\\S\]\*(.*)\[\\s\\S\]\*", pattern) for pattern in node.patterns]
            start = "".join(found[1].replace("\\", "") for found in wanted if found)
            while not _allows(node, drawn := start + text()):
                pass
            return drawn


def _allows(free, text):
    if not all(re.fullmatch(pattern, text) for pattern in free.patterns):
        return False
    return not any(stop in text for stop in free.stops) and not (free.unless and re.match(free.unless, text))
