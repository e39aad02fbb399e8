"""benchmarks/accuracy.py, on made-up results."""

import json
import sys

from benchmarks import accuracy
from benchmarks.line_items import right_items


def test_the_table_counts_each_half(tmp_path, monkeypatch, capsys):
    labels = [
        {"file": "a.jpg", "data": {"company": "Corner Market Ltd", "total": {"any_of": [7.5, 7.49]}, "date": None}},
        {"file": "b.jpg", "data": {"date": "2024-04-03", "total": 3}},
        {"file": "c.jpg", "data": {"total": 1}},
    ]
    first = {"company": "CORNER MARKT LTD.", "total": 7.49, "date": None}
    results = [
        {"file": "x/a.jpg", "data": first, "sources": {"/total": [{"text": "7.49"}]}},
        {"file": "x/b.jpg", "data": {"date": "2024-03-04", "total": 3.01}, "review": {"/date": "two days"}},
        {"file": "x/c.jpg", "error": "damaged"},
    ]
    for name in accuracy.SETS:
        (tmp_path / f"{name}.labels.jsonl").write_text("\n".join(map(json.dumps, labels)))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, results)))
    monkeypatch.setattr(sys, "argv", ["accuracy.py", str(tmp_path), "--results", str(tmp_path)])
    accuracy.main()
    assert capsys.readouterr().out.splitlines()[2:5] == [
        "| receipts | tuning | 4 | 75.0% | 0.0% | 25.0% | 50.0% | - |",
        "| receipts | held out | 2 | 0.0% | 50.0% | 50.0% | - | - |",
        "| receipts | all | 6 | 50.0% | 16.7% | 33.3% | 50.0% | - |",
    ]


def test_a_line_item_needs_its_name_and_amount_and_counts_once():
    tea = {"description": "Green tea", "amount": 2.0}
    given = [tea | {"description": "B1 GREEN TEA"}, tea, tea | {"amount": 2.01}, tea | {"description": "Cake"}]
    assert right_items(given, [tea]) == [0]
    assert right_items(given, [tea] * 4) == [0, 1]
