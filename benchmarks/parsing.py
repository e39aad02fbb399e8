"""Shows that parsing is linear: a 1 MB argument against a 100 kB one, in each encoding, fed four characters at a time.

Run: python benchmarks/parsing.py
"""

import time
from typing import Any

from treadle_parsers import Parser, get_format
from treadle_types.events import ToolCall

ENCODINGS = {
    "JSON": "hermes",
    "tags": "qwen3_coder",
    "typed tags": "deepseek_v4",
    "Python": "pythonic",
    "bare keys": "gemma4",
    "elements": "minimax_m3",
}
LINE = '    if a < b and name != "ebb":  # </not> a [marker]\n'
ROW = {"type": "object", "properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}
PROPERTIES = {"code": {"type": "string"}, "rows": {"type": "array", "items": ROW}}
TOOLS = [{"type": "function", "function": {"name": "save", "parameters": {"properties": PROPERTIES}}}]
PIECE = 4  # characters, about one token


def written(format: str, arguments: dict[str, Any]) -> str:
    return "".join(segment.text for segment in get_format(format).write_calls([ToolCall("save", arguments)]))


def seconds(format: str, key: str, size: int) -> float:
    """The best of three times to parse a call of about `size` characters."""
    unit: Any = LINE if key == "code" else [{"n": 12, "s": LINE}]
    unit_size = len(written(format, {key: unit * 2})) - len(written(format, {key: unit}))
    arguments = {key: unit * (size // unit_size)}
    text = written(format, arguments)
    times = []
    for _ in range(3):
        parser, start = Parser(format, TOOLS), time.perf_counter()
        for at in range(0, len(text), PIECE):
            parser.feed(text[at : at + PIECE])
        parser.finish()
        times.append(time.perf_counter() - start)
        assert parser.result.tool_calls == [ToolCall("save", arguments)]
    return min(times)


def main() -> None:
    print("| Encoding | Argument | 100 kB | 1 MB | Ratio | A piece |\n|---|---|---|---|---|---|")
    for encoding, format in ENCODINGS.items():
        for key, label in (("code", "string"), ("rows", "list of objects")):
            small, large = seconds(format, key, 100_000), seconds(format, key, 1_000_000)
            figures = f"{small * 1e3:.0f} ms | {large * 1e3:.0f} ms | {large / small:.1f} | {large * PIECE:.1f} µs"
            print(f"| {encoding} | {label} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
