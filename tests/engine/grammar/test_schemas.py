import json
import random
import socket

import pydantic
import pytest

from benchmarks.schemas import verdict
from tests.engine.grammar.walking import program_of, takes, validator, wander
from treadle.structured.grammar import Grammar
from treadle_engine import spell_checked
from treadle_types.errors import SchemaError
from treadle_types.grammar import Json

DRAFT4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
INT, TEXT = {"type": "integer"}, {"type": "string"}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


# A schema, values that it allows, and values that it does not.
EXACT = {
    "tagged union": (
        {"oneOf": [closed(kind={"const": "a"}, x=INT), closed(kind={"const": "b"}, x=TEXT)]},
        [{"kind": "a", "x": 1}, {"kind": "b", "x": "1"}],
        [{"kind": "a", "x": "1"}],
    ),
    "overlapping oneOf": ({"oneOf": [{"type": "number", "maximum": 5}, INT]}, [2.5, 6], [2, 6.5]),
    "one key or the other": (
        {"properties": {"a": INT, "b": INT}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "allOf": (
        {"allOf": [{"properties": {"z": INT}, "required": ["z"]}], "properties": {"a": INT, "z": {"minimum": 1}}},
        [{"z": 1, "a": 0}],
        [{"z": 0, "a": 0}],
    ),
    "dependencies": (
        DRAFT4 | {"properties": {"a": INT, "b": INT}, "dependencies": {"a": ["b"], "b": {"maxProperties": 2}}},
        [{}, {"b": 1}, {"a": 1, "b": 1}],
        [{"a": 1}, {"a": 1, "b": 1, "c": 1}],
    ),
    "not": ({"type": "string", "not": {"anyOf": [{"enum": ["no"]}, {"pattern": "^x"}]}}, ["n", "ax"], ["no", "xa"]),
    "if": (
        closed(unit=TEXT, n=INT)
        | {"if": {"properties": {"unit": {"const": "%"}}}, "then": {"properties": {"n": {"maximum": 100}}}},
        [{"unit": "%", "n": 100}, {"unit": "kg", "n": 101}],
        [{"unit": "%", "n": 101}],
    ),
    "draft 4 bounds": (DRAFT4 | INT | {"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
    "draft 4 tuple": (DRAFT4 | {"items": [INT, TEXT], "additionalItems": False}, [[1], [1, ""]], [[""], [1, "", 1]]),
    "draft 4 ref": (DRAFT4 | {"$ref": "#/definitions/a%20b", "maximum": 1, "definitions": {"a b": INT}}, [2], [""]),
    "ref by id": (
        {
            "$id": "urn:x",
            "prefixItems": [{"$ref": "#n"}, {"$ref": "urn:t"}],
            "$defs": {"n": INT | {"$anchor": "n"}, "t": TEXT | {"$id": "urn:t"}},
        },
        [[1, ""]],
        [[1, 1], ["", ""]],
    ),
    "recursion": (
        closed(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
        [{"next": {"next": None}}],
        [{"next": {}}],
    ),
    "unknown format": (TEXT | {"format": "colour"}, ["anything"], [1]),
    "date": (TEXT | {"format": "date"}, ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29", "2024-04-31"]),
    "uri": (TEXT | {"format": "uri"}, ["https://[::1]:80/a?b#c", "urn:a:b"], ["/a", "http://a b", "a:%zz"]),
    "escapes": (TEXT | {"pattern": '^["\\\\\\n]+$', "maxLength": 2}, ['"\\', "\n"], ['"""', "n"]),
    "length in characters": (TEXT | {"minLength": 2, "maxLength": 2}, ["é😀", "\x00\x7f"], ["😀", "abc"]),
    "unicode class": (TEXT | {"pattern": r"^\p{Lu}\p{Ll}+$"}, ["Émile"], ["émile"]),
    "few unique items": ({"items": {"enum": [1, "a", True]}, "uniqueItems": True}, [[True, 1], []], [[1, "a", 1]]),
    "contains": ({"contains": TEXT, "maxItems": 2}, [[1, ""]], [[1, 2], [1, 2, ""]]),
    "names": (
        {"propertyNames": {"maxLength": 1}, "patternProperties": {"[ab]": INT}},
        [{"a": 1, "c": ""}],
        [{"ab": 1}, {"b": ""}],
    ),
    "unevaluated": ({"properties": {"a": INT}, "unevaluatedProperties": False}, [{"a": 1}], [{"b": 1}]),
    "keywords as names": (closed(enum=INT, id=INT, **{"$ref": INT}), [{"enum": 1, "id": 1, "$ref": 1}], [{}]),
}


@pytest.mark.parametrize("matcher", ["llguidance", "xgrammar"])
@pytest.mark.parametrize("name", EXACT)
def test_enforced_by_the_matcher_alone(name, matcher):
    schema, good, bad = EXACT[name]
    program, complain = program_of(Json(json.dumps(schema)), matcher), validator(schema)
    assert program.unenforced == ()
    for value in good + bad:
        valid = any(value is other for other in good)
        assert takes(program, json.dumps(value, ensure_ascii=False)) == valid, value
        assert (complain(value) is None) == valid, value


@pytest.mark.parametrize(
    ("schema", "keyword", "bad", "complaint"),
    [
        (closed(a={"items": INT, "uniqueItems": True}), "uniqueItems", {"a": [1, 1]}, "/a: [1, 1] has non-unique"),
        (TEXT | {"pattern": r"^(.)\1$"}, "pattern", "ab", "does not match"),
        (INT | {"multipleOf": 7919}, "multipleOf", 5, "not a multiple"),
        (INT | {"not": {"multipleOf": 2}}, "not", 4, "should not be valid"),
        (TEXT | {"format": "regex"}, "format", "(", "not a valid regex"),
        ({"contains": INT, "maxContains": 1}, "maxContains", [1, 2], "Too many"),
        ({"minProperties": 2}, "minProperties", {"a": 1}, "enough properties"),
    ],
)
def test_what_is_not_enforced_is_named_and_validated(schema, keyword, bad, complaint):
    assert Grammar.from_schema(schema).unenforced == [keyword]
    assert complaint in validator(schema)(bad)


def test_a_keyword_that_cannot_be_reached_is_not_named():
    unenforced = {"uniqueItems": True}
    assert Grammar.from_schema(INT | unenforced | {"$defs": {"unused": unenforced}}).unenforced == []


def test_the_layout_leaves_no_choice_of_whitespace():
    grammar = Grammar.from_schema({})
    assert grammar.accepts('{"a": [1, {}], "b": "\\u00e9\\ud83d\\ude00\\/"}')
    assert not any(map(grammar.accepts, ['{"a":1}', "[1,2]", "[ 1]", " 1", "1\n", '"\\ud83d"', '"\n"', "[1", ""]))


def test_required_keys_keep_their_order_and_a_skipped_key_may_follow_once():
    grammar = Grammar.from_schema({"properties": dict.fromkeys("zayb", INT), "required": ["b", "a"]})

    def accepts(keys):
        return grammar.accepts("{" + ", ".join(f'"{key}": 1' for key in keys) + "}")

    assert all(map(accepts, ["zayb", "ab", "abyz", "abxzx"]))
    assert not any(map(accepts, ["ba", "zabz", "zzab", "aba", "xab", "zay"]))


def test_sorted_properties_may_also_follow_the_order_of_required():
    grammar = Grammar.from_schema(closed(a=INT, b=INT, c=INT) | {"required": ["c", "a", "b"]})
    assert grammar.accepts('{"a": 1, "b": 1, "c": 1}')
    assert grammar.accepts('{"c": 1, "a": 1, "b": 1}')
    assert not grammar.accepts('{"b": 1, "a": 1, "c": 1}')


@pytest.mark.parametrize("count", [63, 64, 65])
def test_many_optional_properties(count):
    program = program_of(Json(json.dumps({"properties": {f"p{i}": INT for i in range(count)}})), "llguidance")
    assert takes(program, json.dumps({f"p{i}": i for i in range(count)}))


def test_no_comma_is_allowed_once_every_key_is_written():
    constraint = program_of(Json(json.dumps(closed(a=INT, b=INT) | {"required": []}))).start()
    assert all(map(constraint.accept, b'{"b": 1, "a": 2'))
    assert not constraint.accept(ord(","))


def test_an_escaped_key_is_no_way_round_a_property():
    assert not Grammar.from_schema({"properties": {"a": INT}}).accepts('{"\\u0061": "text"}')


def test_a_pydantic_type():
    class Line(pydantic.BaseModel):
        price: float = pydantic.Field(gt=0)
        parts: list["Line"] = []

    grammar = Grammar.from_schema(Line)
    assert grammar.accepts('{"price": 1.5, "parts": [{"price": 2}]}')
    assert not grammar.accepts('{"price": 1.5, "parts": [{"price": 0}]}')


def nested(levels):
    schema = INT
    for _ in range(levels - 1):
        schema = closed(a=schema)
    return schema


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (False, "no value can satisfy"),
        ({"enum": []}, "enum"),
        (closed(age=INT | {"minimum": 5, "maximum": 4}), "'/age' is required, but allows nothing under type, minimum"),
        (TEXT | {"pattern": "^abc$", "maxLength": 2}, "maxLength"),
        (closed(child={"$ref": "#"}), "without end"),
        ({"anyOf": [INT, {"$ref": "#"}]}, "circle"),
        ({"$ref": "#/$defs/gone"}, "points to nothing"),
        ({"properties": {"a\nb": {"type": "text"}}}, "must name JSON types"),
        ({"required": True}, "list of property names"),
        ({"minLength": -1}, "minLength"),
        ({"pattern": "(a"}, "unclosed"),
        ({"maximum": float("nan")}, "not a finite number"),
        ({"const": "\ud800"}, "surrogate"),
        ({"enum": [{1, 2}]}, "cannot be read"),
        ([], "must be an object"),
        ({"description": "x" * 2**20}, "limit of 1,048,576 bytes"),
        (nested(65), "limit of 64 levels"),
        (nested(3000), "limit of 64 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("use", [Grammar.from_schema, validator])
def test_an_unusable_schema_gets_one_line_that_names_the_cause(use, schema, cause):
    with pytest.raises(SchemaError) as caught:
        use(schema)
    assert cause in str(caught.value)
    assert "\n" not in str(caught.value)


def test_the_deepest_schema_allowed_works():
    text = '{"a": ' * 63 + "1" + "}" * 63
    assert Grammar.from_schema(nested(64)).accepts(text)
    assert validator(nested(64))(json.loads(text)) is None


def test_a_ref_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(SchemaError, match="never fetched"):
            Grammar.from_schema({"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/a.json"})
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(("stride", "slack"), [pytest.param(1, 0, marks=pytest.mark.slow), (12, 2)])
def test_real_schemas(shared, stride, slack):
    with (shared / "schemas" / "cases.jsonl").open(encoding="utf-8") as lines:
        cases = [json.loads(line) for line in lines][1 % stride :: stride]
    for case in cases:  # a few have a misspelt keyword, which their labels take for an annotation
        case["schema"] = spell_checked(case["schema"], published=True)
    verdicts = [verdict(case) for case in cases]
    assert not {"silently wrong", "not caught"} & set(verdicts)
    assert verdicts.count("exact") >= 0.96 * len(cases) - slack
    assert verdicts.count("exact") + verdicts.count("caught by validation") >= 0.98 * len(cases) - slack
    rng = random.Random(0)
    for case in (case for case, found in zip(cases, verdicts, strict=True) if found != "refused"):
        schema = case["schema"]
        program, complain = program_of(Json(json.dumps(schema))), validator(schema)
        for text in filter(None, (wander(program, rng) for _ in range(2))):
            assert program.unenforced or complain(json.loads(text)) is None, (case["id"], text)
