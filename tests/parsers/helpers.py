import json
from pathlib import Path

from treadle_engine.grammar.vocabulary import Vocabulary
from treadle_parsers import Parser, all_formats

# Model-written examples of each format, not recordings of real generations.
CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text("utf-8").splitlines()]
NAMES = [format.name for format in all_formats()]


def tool(name, properties=None, required=(), **more):
    parameters = {"type": "object", "properties": properties or {}, "required": list(required), **more}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def joined(segments):
    return "".join(segment.text for segment in segments)


def exact(calls):
    """Calls in a form that tells 1 from 1.0 and from true."""
    return [(call.name, json.dumps(call.arguments, sort_keys=True)) for call in calls]


def random_pieces(text, rng):
    at = 0
    while at < len(text):
        size = rng.choice([0, 1, 2, 3, 5, 8, 21])
        yield text[at : at + size]
        at += size


def stream(format, pieces, **options):
    """Parse in pieces, and check that the events add up to the result."""
    parser = Parser(format, **options)
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish()
    result = parser.result
    assert "".join(event.text for event in events if event.type == "text") == result.content
    assert "".join(event.text for event in events if event.type == "reasoning") == result.reasoning
    assert [event.call for event in events if event.type == "tool_call"] == result.tool_calls
    for call in result.tool_calls:
        deltas = [event for event in events if event.type == "tool_call_delta" and event.id == call.id]
        if not result.malformed:  # where ids are counted, a failed call and the next share one
            assert json.loads("".join(delta.text for delta in deltas)) == call.arguments
            assert {delta.name for delta in deltas} == {call.name}
    return result


def marker_vocabulary(markers):
    """A vocabulary of bytes and of `markers`, added as tokens that are not special, and its tokenizer."""
    added = {marker: 256 + index for index, marker in enumerate(markers)}
    spellings = [*(bytes([byte]) for byte in range(255)), b"<eos>", *map(str.encode, added)]
    vocabulary = Vocabulary(spellings, added, [255], lambda text: list(text.encode()))

    def encode(text):
        parts = vocabulary.split_marker(text)
        return [token for part in parts for token in (part.encode() if isinstance(part, str) else [part])]

    return vocabulary, encode
