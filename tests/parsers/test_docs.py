import re
from pathlib import Path

from tests.parsers.helpers import joined
from treadle_parsers import all_formats, parse
from treadle_types.events import ToolCall

PAGE = (Path(__file__).parents[2] / "docs" / "formats.md").read_text("utf-8")


def test_the_examples_run():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(code, names)
    call = ToolCall("tide", {"days": 2})
    assert names["result"].tool_calls == [call]
    assert names["events"][-1].call == call
    result = parse(names["ACME"], joined(names["ACME"].write_turn("Yes.", [call], "Hm.")), names["tools"])
    assert (result.reasoning, result.content, result.tool_calls) == ("Hm.", "Yes.", [call])


def test_the_table_has_every_format_and_alias():
    for format in all_formats():
        row = re.search(rf"^\| `{format.name}` \|.*", PAGE, re.MULTILINE)[0]
        assert all(f"`{alias}`" in row for alias in format.aliases)
