"""What reaches a tool, what the model is shown of its result, and what the log says of it."""

import json
import logging
import sqlite3
from collections import deque, namedtuple
from dataclasses import dataclass
from decimal import Decimal
from types import MappingProxyType, SimpleNamespace

import pytest

from treadle import LLM, ToolCall
from treadle.cores import End, Job, Update
from treadle.testing import Scripted
from treadle_types.events import ToolCallDeltaEvent, ToolCallEvent

ROW = {"id": 7, "name": "Ann"}


class CallsOnce(Scripted):
    """Calls `pay` with exactly this text as its arguments, and then follows the script."""

    def __init__(self, arguments, script=("Done.",)):
        super().__init__(script)
        self.arguments = arguments

    def submit(self, request):
        if request.turns[-1].role == "tool":
            return super().submit(request)
        call = ToolCall("pay", json.loads(self.arguments), "c1")
        events = [*(ToolCallDeltaEvent("c1", "pay", piece) for piece in self.arguments), ToolCallEvent(call)]
        job = Job()
        job.put(Update(0, events, end=End("tool_calls", 1)), last=True)
        return job


def shown(value):
    def look():
        return value

    return json.loads(LLM(Scripted([ToolCall("look"), "Seen."])).run("x", tools=[look]).messages[2]["content"])


def query(sql):
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    return database.execute(sql)


def test_sqlite_rows_reach_the_model_by_column():
    @dataclass
    class Page:
        rows: list

    sql = "select 7 as id, 'Ann' as name"
    assert shown(query(sql).fetchone()) == ROW
    assert shown(query(sql).fetchall()) == shown(query(sql)) == [ROW]
    assert shown({"rows": query(sql).fetchall()}) == shown(Page(query(sql).fetchall())) == {"rows": [ROW]}
    joined = query("select 1 as id, 2 as id, x'ff00' as photo").fetchone()
    assert shown(joined) == {"id": 1, "id:1": 2, "photo": "[2 bytes of binary data]"}


def test_other_records_reach_the_model_by_name():
    class Customer:
        def __init__(self):
            self.id, self.name, self._session = 7, "Ann", "private"

    for record in (namedtuple("Row", ROW)(**ROW), MappingProxyType(ROW), Customer()):
        assert shown([record]) == [ROW]
    assert shown({1: ROW}.values()) == [ROW]


def test_a_row_inside_another_object_never_reaches_the_model_as_an_address():
    class Found:
        def __init__(self, row):
            self.row, self.key = row, "left out of the repr"

        def __repr__(self):
            return f"Found({self.row!r})"

    row = query("select 7 as id, 'Ann' as name").fetchone()
    assert shown(SimpleNamespace(row=row, _key="private")) == shown(Found(row)) == {"row": ROW}
    assert shown(SimpleNamespace(page=SimpleNamespace(rows=deque([row])))) == {"page": {"rows": [ROW]}}


def test_a_table_reaches_the_model_whole():
    pandas = pytest.importorskip("pandas")
    rows = [{"id": number, "name": "Ann"} for number in range(100)]
    table = pandas.DataFrame(rows)
    assert shown(table) == shown(table.set_index("id")) == rows
    assert shown(table.iloc[7]) == ROW
    assert shown(pandas.DataFrame({"paid": pandas.to_datetime([None])})) == [{"paid": None}]


def test_a_decimal_in_a_result_keeps_its_digits():
    assert shown({"total": Decimal("12345678901234567.80")}) == {"total": "12345678901234567.80"}


def test_the_history_has_a_calls_numbers_as_they_were_written(tmp_path):
    def pay(amount: Decimal): ...

    written = '{"amount": 12345678901234567.80}'
    for model in (CallsOnce(written), Scripted([])):  # the second is replayed from the checkpoint
        (reply,) = LLM(model).map(["x"], tools=[pay], checkpoint=tmp_path / "job")
        assert reply.messages[1]["tool_calls"][0]["function"]["arguments"] == written
    reply = LLM(CallsOnce(written)).chat("x", tools=[pay])
    reply.tool_calls[0].arguments["amount"] = 5
    assert reply.messages[1]["tool_calls"][0]["function"]["arguments"] == '{"amount": 5}'


@pytest.mark.parametrize("level", [logging.INFO, logging.DEBUG])
def test_tool_calls_are_logged_and_their_data_only_at_debug(caplog, monkeypatch, level):
    def greet(name: str):
        return "Hello, secret"

    def fail():
        raise LookupError("no secret")

    monkeypatch.setattr(logging.getLogger("treadle"), "propagate", True)
    model = Scripted([ToolCall("greet", {"name": "secret"}), ToolCall("fail"), ToolCall("absent"), "Done."])
    with caplog.at_level(level, "treadle"):
        LLM(model).run("x", tools=[greet, fail])
    for line in ("call_1: greet returned", "call_2: fail raised LookupError", "call_3: absent was refused or failed"):
        assert line in caplog.text
    for data in ('{"name": "secret"}', "Hello, secret", "no secret"):
        assert (data in caplog.text) == (level == logging.DEBUG)
    assert [record.levelname for record in caplog.records if "raised" in record.message] == ["WARNING"]
