"""Random schemas, judged by an untouched `jsonschema`."""

import itertools
import json
import random

import jsonschema
import pytest

from tests.engine.grammar.walking import program_of, takes, validator, wander
from treadle_types.errors import SchemaError
from treadle_types.grammar import Json

SCALARS = [None, True, False, 0, 1, 2, -3, 6, 10, 0.5, 2.5, -1.25, "", "a", "b", "ab", "abc", "1", 'é"\n']
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_value(rng, depth=2):
    kind = rng.random() if depth else 1
    if kind < 0.35:
        return {key: random_value(rng, depth - 1) for key in rng.sample("abcd", rng.randint(0, 3))}
    if kind < 0.55:
        return [random_value(rng, depth - 1) for _ in range(rng.randint(0, 3))]
    return rng.choice(SCALARS)


def random_schema(rng, depth=3, inside=False):
    def inner():
        return random_schema(rng, depth - 1, True)

    def beside():
        return random_schema(rng, depth - 1, inside)

    def keys():
        return rng.sample("abc", rng.randint(1, 2))

    if depth < 3 and rng.random() < 0.12:
        return rng.choice([True, False, {"$ref": "#"} if inside else {}])
    makers = {
        "type": lambda: rng.sample(TYPES, rng.randint(1, 3)),
        "enum": lambda: [random_value(rng, 1) for _ in range(3)],
        "const": lambda: random_value(rng, 1),
        "required": keys,
        "dependentRequired": lambda: {rng.choice("abc"): keys()},
        "pattern": lambda: rng.choice(["^a", "b", "^[ab]*\\Z", "[0-9]", "^(?!a)"]),
        "multipleOf": lambda: rng.choice([2, 3, 0.5, 0.25]),
        "uniqueItems": lambda: True,
    }
    for name in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
        makers[name] = lambda: rng.choice([0, 1, 2.5, -3, 10])
    for edge, what in itertools.product(("min", "max"), ("Length", "Items", "Properties")):
        makers[edge + what] = lambda: rng.randint(0, 3)
    names = rng.sample(sorted(makers), rng.randint(0, 2)) + ["type"] * (rng.random() < 0.4)
    nested = {
        "properties": lambda: {key: inner() for key in keys()},
        "patternProperties": lambda: {rng.choice(["^a", "[bc]", "d"]): inner()},
        "prefixItems": lambda: [inner() for _ in keys()],
        "dependentSchemas": lambda: {rng.choice("abc"): beside()},
        **dict.fromkeys(["additionalProperties", "items", "contains", "propertyNames"], inner),
        **dict.fromkeys(["not", "if"], beside),
        **dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [beside() for _ in range(rng.randint(2, 3))]),
    }
    names += rng.sample([*nested, "properties", "oneOf"], rng.randint(0, 2)) if depth else []
    schema = {name: (makers | nested)[name]() for name in names}
    if "properties" in schema and rng.random() < 0.4:
        schema["additionalProperties"] = False
    if "if" in schema:
        schema |= {name: beside() for name in rng.sample(["then", "else"], rng.randint(1, 2))}
    return schema


def orderings(value):
    if isinstance(value, list):
        return map(list, itertools.product(*map(orderings, value)))
    if not isinstance(value, dict):
        return [value]
    return (
        dict(zip(order, values, strict=True))
        for order in itertools.permutations(value)
        for values in itertools.product(*(orderings(value[key]) for key in order))
    )


def check(seed, matcher=None):
    rng = random.Random(seed)
    schema = random_schema(rng)
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    values = SCALARS + [random_value(rng) for _ in range(40)]
    try:
        program = program_of(Json(json.dumps(schema)), matcher)
    except SchemaError as error:
        assert "no value can satisfy" in str(error), schema
        assert not any(map(is_valid, values)), schema
        return
    complain = validator(schema)
    for value in values:
        valid = is_valid(value)
        assert (complain(value) is None) == valid, (schema, value)
        if valid:
            assert any(takes(program, json.dumps(v, ensure_ascii=False)) for v in orderings(value)), (schema, value)
        elif not program.unenforced:
            assert not takes(program, json.dumps(value, ensure_ascii=False)), (schema, value)
    for _ in range(8):
        if (text := wander(program, rng)) is not None:
            value = json.loads(text)
            assert program.unenforced or (is_valid(value) and complain(value) is None), (schema, text)


@pytest.mark.parametrize("first", range(0, 150, 50))
def test_valid_values_pass_and_invalid_ones_only_under_a_named_keyword(first):
    for seed in range(first, first + 50):
        check(seed)


@pytest.mark.slow
@pytest.mark.parametrize(("matcher", "count"), [("llguidance", 3000), ("xgrammar", 300)])
def test_many_more(matcher, count):
    for seed in range(1000, 1000 + count):
        check(seed, matcher)
