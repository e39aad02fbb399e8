import io
from datetime import datetime

import openpyxl
import pytest

from tests.multimodal.document.office.samples import edited, opendocument, png, saved, shown, text, workbook
from treadle_multimodal.document.office import read_office
from treadle_multimodal.document.office.spreadsheet.number_formats import format_value
from treadle_types.errors import MediaError

SHEET = "xl/worksheets/sheet1.xml"
ACCOUNTING = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'


@pytest.mark.parametrize(
    ("value", "code", "expected"),
    [
        (100.1 - 100, "General", "0.1"),
        (4006381333931.0, "General", "4006381333931"),
        (1234567890.12, "General", "1234567890.12"),
        (-1200, "General", "-1200"),
        (0, "General", "0"),
        (2.675, "0.00", "2.68"),
        (2.5, "0", "3"),
        (-0.001, "0.00", "0.00"),
        (7, "000", "007"),
        (5551234567, "(000) 000-0000", "(555) 123-4567"),
        (42, '"INV-"0000', "INV-0042"),
        (0.1925, "0.0%", "19.3%"),
        (-1234.5, "$#,##0.00", "-$1,234.50"),
        (-1234.5, "#,##0.00\\ [$€-407];[Red]\\-#,##0.00\\ [$€-407]", "-1,234.50 €"),
        (-1234.5, "#,##0.00;[Red]#,##0.00", "-1,234.50"),
        (-5, '0.00" CR";0.00" DR"', "5.00 DR"),
        (-1234.5, ACCOUNTING, "$(1,234.50)"),
        (0, ACCOUNTING, "$-"),
        ("n/a", ACCOUNTING, "n/a"),
        ("17", '"No. "@', "No. 17"),
        (12345678, '0.0,,"M"', "12.3M"),
        (12345678, r"[>=10000000]##\,##\,##\,##0;[>=100000]##\,##\,##0;##,##0", "1,23,45,678"),
        (12345, "0.00E+00", "1.23E+04"),
        (1.75, "# ?/?", "1 3/4"),
        (3, 'General" days"', "3 days"),
        (45356.75, "dd/mm/yy hh:mm", "05/03/24 18:00"),
        (45356.75, "m/d/yyyy h:mm AM/PM", "3/5/2024 6:00 PM"),
        (45356, "[$-407]dddd, d. mmmm yyyy;@", "Dienstag, 5. März 2024"),
        (0.75, "h:mm am/pm", "6:00 PM"),
        (1.5, "[h]:mm", "36:00"),
        (0, "yyyy-mm-dd", "0"),
        (1e12, "yyyy-mm-dd", "1000000000000"),
        (1e308, "0.00%", "1" + "0" * 310 + ".00%"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_value_is_shown_by_its_format(value, code, expected):
    assert format_value(value, code) == expected


@pytest.mark.parametrize("is_1904", [False, True])
def test_a_date_in_the_readers_own_format_is_written_year_first(is_1904):
    def fill(book, sheet):
        for column, number in enumerate([14, 22, 15]):
            sheet.write_datetime(0, column, datetime(2024, 3, 5, 9, 30), book.add_format({"num_format": number}))

    assert text(workbook(fill, date_1904=is_1904)) == "2024-03-05 | 2024-03-05 09:30 | 5-Mar-24"


def test_a_date_stored_as_text_is_formatted():
    (book := openpyxl.Workbook(iso_dates=True)).active["A1"] = datetime(2024, 3, 5)
    book.active["A1"].number_format = "dd.mm.yyyy"
    assert text(saved(book)) == "05.03.2024"


def test_a_formula_saved_without_its_value_is_a_notice():
    (book := openpyxl.Workbook()).active.append([5, "=A1*2"])
    for data in (saved(book), workbook(lambda _, sheet: sheet.write_row("A1", [5, "=A1*2"]))):  # the second stores 0
        document = read_office(data, "a")
        assert shown(document) == "5"
        assert "formulas were saved without their values, in B1;" in document.notices[0]


def test_a_formula_that_excel_calculated_may_be_zero():
    data = workbook(lambda _, sheet: sheet.write_row("A1", [0, "=A1*2"]))
    document = read_office(edited(data, "xl/workbook.xml", ' fullCalcOnLoad="1"', ""), "a")
    assert (shown(document), document.notices) == ("0 | 0", [])


def test_a_value_that_its_format_hides_is_a_notice():
    def fill(book, sheet):
        sheet.write("A1", "a")
        sheet.write_row("B1", [12.5, "secret", 0], book.add_format({"num_format": ";;;"}))

    document = read_office(workbook(fill), "a")
    assert shown(document) == "a"
    assert document.notices == ["a: in sheet Totals, not read: 2 values hidden by a number format"]


def test_pictures_in_cells_headers_and_footers_are_read():
    def fill(_, sheet):
        sheet.set_header("&L&G", {"image_left": "a.png", "image_data_left": io.BytesIO(png("black"))})
        sheet.set_footer("&R&G", {"image_right": "b.png", "image_data_right": io.BytesIO(png("white"))})
        sheet.write_row("A2", ["Total", 5])
        for place, colour in [("A3", "blue"), ("A1", "red"), ("A4", "green")]:
            sheet.embed_image(place, f"{colour}.png", {"image_data": io.BytesIO(png(colour))})
        sheet.set_row(3, None, None, {"hidden": True})

    document = read_office(workbook(fill), "a")
    assert shown(document) == "<(0, 0, 0)>\n<(255, 0, 0)>\nTotal | 5\n<(0, 0, 255)>\n<(255, 255, 255)>"
    assert document.notices == ["a: in sheet Totals, not read: 1 hidden row"]


def test_a_picture_in_a_cell_may_be_linked_or_lost():
    data = workbook(lambda _, sheet: sheet.embed_image("A1", "a.png", {"image_data": io.BytesIO(png())}))
    linked = edited(data, "xl/richData/rdrichvaluestructure.xml", "_localImage", "_webImage")
    assert "1 linked picture" in read_office(linked, "a").notices[0]
    assert text(edited(data, "xl/metadata.xml", 'i="0"', 'i="7"')) == "#VALUE!"


def test_a_merged_range_shows_its_first_value_only():
    data = workbook(lambda _, sheet: sheet.write_row("A1", ["a", "covered", "c"]))
    merged = '</sheetData><mergeCells><mergeCell ref="A1:B1048576"/></mergeCells>'
    assert text(edited(data, SHEET, "</sheetData>", merged)) == "a | | c"


def test_strings_are_read_as_typed():
    def fill(book, sheet):
        sheet.write_row("A1", ["two\r\nlines", "_x0041_", "007"])
        sheet.write_rich_string("D1", "10", book.add_format({"font_script": 1}), "6")

    for options in ({}, {"in_memory": False, "constant_memory": True}):  # shared strings, and strings in the cells
        assert text(workbook(fill, **options)) == "two lines | _x0041_ | 007 | 10 6"


def test_rows_and_cells_need_no_numbers():
    rows = (
        '<row><c><v>1</v></c><c/><c t="b"><v>1</v></c></row><row><c t="e"><v>#N/A</v></c><c r="C2"><v>2.5</v></c></row>'
    )
    data = edited(workbook(lambda *_: None), SHEET, "<sheetData/>", f"<sheetData>{rows}</sheetData>")
    assert text(data) == "1 | | TRUE\n#N/A | | 2.5"


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ('<c t="b"><v>true</v></c><c t="b"><v>false</v></c><c t="str"><v>true</v></c>', "TRUE | FALSE | true"),
        ("<c><v>NaN</v></c><c><v>-INF</v></c><c><v>Infinity</v></c>", "#NUM! | #NUM! | #NUM!"),
        ('<c><v>-nan</v></c><c t="b"><v> </v></c><c><v>+inf</v></c><c><v>-2</v></c>', "#NUM! | | #NUM! | -2"),
        ('<c><v>12,5</v></c><c><v>N/A</v></c><c t="b"><v>y</v></c><c t="d"><v>soon</v></c>', "12,5 | N/A | y | soon"),
        ('<c s="0"/><c r="B1"><v>1</v></c><c s="0"/><c r="D1"><v>2</v></c><c s="0"/>', "1 | | 2"),
        ('<c r="A1"><v>1</v></c><c r="C1" s="0"/><c r=""><v>2</v></c>', "1 | | | 2"),
        ('<c s=""><v>1</v></c><!-- a remark --><c><v>2</v></c><extLst/>', "1 | 2"),
        ('<c t="inlineStr"><is><r><rPr><family val="34"/></rPr><t>a</t></r></is></c>', "a"),
        ('<c t="inlineStr"><v>a</v></c><c t="inlineStr"/><c><v/></c><c><v>1e3</v></c>', "a | | | 1000"),
        ('<c t="d"><v>2024-03-05</v></c><c t="d"><v>2024-03-05T09:30:00Z</v></c>', "2024-03-05 | 2024-03-05 09:30"),
    ],
)
@pytest.mark.parametrize("namespace", ["", ' xmlns=""'])
def test_cells_are_read_as_export_programs_write_them(cells, expected, namespace):
    rows = f"<sheetData{namespace}><row>{cells}</row></sheetData>"
    assert text(edited(workbook(lambda *_: None), SHEET, "<sheetData/>", rows)) == expected


def test_styles_that_are_not_valid_refuse_no_workbook():
    data = workbook(lambda _, sheet: sheet.write("A1", "a"))
    assert text(edited(data, "xl/styles.xml", '<family val="2"/>', '<family val="34"/>')) == "a"


def test_a_row_with_a_blank_number_and_an_inline_formula_with_no_value():
    rows = '<sheetData><row r=""><c><v>1</v></c><c t="inlineStr"><f>A1</f><v/></c></row></sheetData>'
    data = edited(workbook(lambda *_: None), SHEET, "<sheetData/>", rows)
    assert text(data) == "1" and "without their values, in B1;" in read_office(data, "file").notices[0]


def test_a_module_of_macros_is_no_sheet():
    data = workbook(lambda _, sheet: sheet.write("A1", "a"))
    assert text(edited(data, "xl/workbook.xml", "</sheets>", '<sheet name="Module" r:id=""/></sheets>')) == "a"


def test_a_range_of_hidden_columns_is_cut_to_the_sheet():
    data = workbook(lambda _, sheet: sheet.write_row("A1", ["a", "b", "c"]))
    columns = f'<cols><col min="{-(10**12)}" max="1" hidden="1"/><col min="3" max="{10**12}" hidden="1"/></cols>'
    assert text(edited(data, SHEET, "<sheetData>", f"{columns}<sheetData>")) == "b"


def test_a_far_cell_adds_no_empty_rows_or_columns():
    def fill(_, sheet):
        sheet.write("A1", "near")
        sheet.write("XFD1048576", "far")

    assert text(workbook(fill)) == "near\n\n| | far"


def test_empty_cells_count_toward_the_limit():
    def fill(_, sheet):
        for index in range(1500):
            sheet.write(index, index, 1)

    with pytest.raises(MediaError, match="limit of 1,000,000 cells"):
        text(workbook(fill))


def repeated(rows, columns, content):
    cell = f'<table:table-cell table:number-columns-repeated="{columns}">{content}</table:table-cell>'
    return f'<table:table-row table:number-rows-repeated="{rows}">{cell}</table:table-row>'


@pytest.mark.parametrize("kind", ["spreadsheet", "text"])
def test_rows_are_read_in_groups_of_any_depth(kind):
    one, two, three = (repeated(1, 2, f"<text:p>{number}</text:p>") for number in (1, 2, 3))
    group = "<table:table-row-group>{}</table:table-row-group>".format
    rows = f"<table:table-header-rows>{one}</table:table-header-rows>{group(group(two))}{three}"
    assert text(opendocument(kind, f"<table:table>{rows}</table:table>")) == "1 | 1\n2 | 2\n3 | 3"


def test_opendocument_elements_of_other_programs_are_read_through():
    body = '<text:p>Due in <x:mark xmlns:x="urn:other">30</x:mark><!-- a remark --> days</text:p>'
    assert text(opendocument("text", body)) == "Due in 30 days"


@pytest.mark.parametrize("kind", ["spreadsheet", "text"])
def test_repeated_cells_are_written_out_only_if_they_have_text(kind):
    rows = repeated(2, 3, "<text:p>1</text:p>") + repeated(10**9, 10**9, "")
    assert text(opendocument(kind, f"<table:table>{rows}</table:table>")) == "1 | 1 | 1\n1 | 1 | 1"


@pytest.mark.parametrize("kind", ["spreadsheet", "text"])
@pytest.mark.parametrize(("count", "length", "unit"), [(10**9, 1, "cells"), (500, 100_000, "characters")])
def test_repeats_count_toward_the_limits(kind, count, length, unit):
    rows = repeated(count, count, f"<text:p>{'a' * length}</text:p>")
    with pytest.raises(MediaError, match=f"limit of [0-9,]+ {unit}"):
        text(opendocument(kind, f"<table:table>{rows}</table:table>"))
