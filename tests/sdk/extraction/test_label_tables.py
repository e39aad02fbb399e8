"""Labels in a table as people keep it."""

import pytest

from tests.multimodal.document.office.samples import edited, workbook
from treadle.extraction.labels import read_labels

ROWS = [["file", "total"], ["a.pdf", 5], ["b.pdf", 7], ["Total", 12]]


@pytest.mark.parametrize("stated_size", ["A1", "A1:XFD1048576"])
def test_the_sheet_with_the_labels_is_found_and_read_whole_without_its_total(tmp_path, stated_size):
    def fill(book, first):
        first.write("A1", "Read me")
        (old := book.add_worksheet()).hide()
        old.write_row("A1", ROWS[0])
        labels = book.add_worksheet()
        for number, row in enumerate(ROWS):
            labels.write_row(number, 0, row)

    (path := tmp_path / "l.xlsx").write_bytes(edited(workbook(fill), "xl/worksheets/sheet3.xml", "A1:B4", stated_size))
    assert [(label.file.name, label.data["total"]) for label in read_labels(path)] == [("a.pdf", 5), ("b.pdf", 7)]


def test_a_file_may_be_named_total(tmp_path):
    (tmp_path / "Total").touch()
    (path := tmp_path / "l.csv").write_text("file,total\nTotal,12\n")
    assert [label.file.name for label in read_labels(path)] == ["Total"]
