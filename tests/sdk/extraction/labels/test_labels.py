"""Saving labels, and reading them back."""

import json

import pytest

from treadle import RequestError
from treadle.extraction.labels import Label, read_labels, save_label


def test_a_saved_label_replaces_only_its_own_record(tmp_path):
    path, file = tmp_path / "labels/l.jsonl", tmp_path / "a.pdf"
    path.parent.mkdir()
    path.write_text('{"file": "../b.pdf", "data": 1, "note": "kept"}\r\n{"file": "./../a.pdf", "data": 2}')
    for label in (Label(file, "ß\u2028"), Label(file, 4, pages="2-3")):
        save_label(path, label)
    assert list(map(json.loads, path.read_bytes().splitlines())) == [
        {"file": "../b.pdf", "data": 1, "note": "kept"},
        {"file": "../a.pdf", "data": "ß\u2028"},
        {"file": "../a.pdf", "pages": "2-3", "data": 4},
    ]
    assert [label.data for label in read_labels(path)] == [1, "ß\u2028", 4]


def test_new_labels_are_private_and_damaged_ones_are_not_written_over(tmp_path):
    path = tmp_path / "l.jsonl"
    save_label(path, Label(tmp_path / "a.pdf", 1))
    assert path.stat().st_mode & 0o077 == 0
    path.write_text("{torn")
    with pytest.raises(RequestError, match="line 1"):
        save_label(path, Label(tmp_path / "a.pdf", 2))
    assert path.read_text() == "{torn"
