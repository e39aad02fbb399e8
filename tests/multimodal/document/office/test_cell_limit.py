"""A file with too many cells is refused before it is parsed, and no other file is."""

import pytest

from tests.multimodal.document.office.samples import opendocument, parts_of, text
from treadle_multimodal.document.office import context
from treadle_types.errors import MediaError

CELL = "<table:table-cell><text:p>1</text:p></table:table-cell>"


@pytest.fixture(autouse=True)
def four_cells(monkeypatch):
    monkeypatch.setattr(context, "MAX_CELLS", 4)


def table(cells, style="shown", row=""):
    return f'<table:table table:style-name="{style}"><table:table-row {row}>{cells}</table:table-row></table:table>'


def excel_xml(count, options=""):
    cells = '<Cell><Data Type="Number">1</Data></Cell>' * count
    sheet = f'<Worksheet Name="a"><Table><Row>{cells}</Row></Table>{options}</Worksheet>'
    return f'<Workbook xmlns="urn:schemas-microsoft-com:office:spreadsheet">{sheet}</Workbook>'


TOO_MANY = {
    "ods": ("opendocument.file.parse", opendocument("spreadsheet", table(CELL * 3) + table(CELL * 2))),
    "fods": (
        "opendocument.file.parse_file",
        parts_of(opendocument("spreadsheet", table(CELL * 5)))["content.xml"].decode().replace("-content", ""),
    ),
    "Excel XML": ("spreadsheet.excel_xml.parse_file", excel_xml(5)),
    "html": ("html.page.LexborHTMLParser", "<table>" + "<TD x=y> <b>$1</b>" * 5),
}


@pytest.mark.parametrize(("parser", "source"), TOO_MANY.values(), ids=TOO_MANY)
def test_too_many_cells_are_refused_before_they_are_parsed(monkeypatch, parser, source):
    monkeypatch.setattr(f"treadle_multimodal.document.office.{parser}", None)
    with pytest.raises(MediaError, match="limit of 4 cells"):
        text(source)


def test_what_is_not_read_of_a_workbook_does_not_count():
    hiding = '<style:style style:name="h" style:family="table"><style:table-properties table:display="false"/>'
    unread = CELL.replace("1", " ") + CELL.replace("table-cell", "covered-table-cell") + "<table:table-cell/>"
    sheets = table(CELL * 5, "h") + table(CELL * 4, row='table:visibility="filter"') + table(CELL * 4 + unread)
    assert text(opendocument("spreadsheet", sheets, f"{hiding}</style:style>")) == "1 | 1 | 1 | 1"
    assert text(excel_xml(5, "<WorksheetOptions><Visible>SheetHidden</Visible></WorksheetOptions>")) == ""


def test_empty_cells_and_those_in_scripts_and_comments_do_not_count():
    row = "<td>1" * 4 + "<td>&nbsp;<td> <b></b></td><td><!-- a -->"
    assert text(f"<script>'<td>1'</script><!-- <td>1 --><table>{row}</table>a") == "1 | 1 | 1 | 1\n\na"
