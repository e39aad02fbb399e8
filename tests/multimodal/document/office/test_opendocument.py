import base64

import pytest

from tests.multimodal.document.office.samples import opendocument, png, shown, text
from treadle_multimodal.document.office import read_office


def style(name, family, properties=""):
    return f'<style:style style:name="{name}" style:family="{family}">{properties}</style:style>'


def cell(words, value=""):
    return f'<table:table-cell office:value="{value}"><text:p>{words}</text:p></table:table-cell>'


def table(*cells):
    return f'<table:table table:style-name="t"><table:table-row>{"".join(cells)}</table:table-row></table:table>'


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("<text:note-ref>1</text:note-ref>", "21 1 of"),
        ("<text:span>1</text:span>2", "21 12 of"),
        ("<text:a>1</text:a><text:s/>", "21 1 of"),
        ("s<text:span>t</text:span>", "21st of"),
    ],
)
def test_a_superscript_with_parts_is_a_word_of_its_own(content, expected):
    raised = style("up", "text", '<style:text-properties style:text-position="super 58%"/>')
    body = f'<text:p>21<text:span text:style-name="up">{content}</text:span> of</text:p>'
    assert text(opendocument("text", body, raised)) == expected


def test_styles_of_two_families_may_share_a_name():
    styles = style("a", "paragraph") + style("a", "text", '<style:text-properties text:display="none"/>')
    body = '<text:p text:style-name="a">Due<text:span text:style-name="a"> never</text:span></text:p>'
    assert text(opendocument("text", body, styles)) == "Due"


@pytest.mark.parametrize("kind", ["spreadsheet", "text"])
def test_a_number_that_only_a_colour_marks_as_negative_keeps_its_sign(kind):
    styles = """
    <number:number-style style:name="credit"><number:number/><number:text> EUR</number:text></number:number-style>
    <number:number-style style:name="debit"><number:number/><number:text> EUR DR</number:text>
     <style:map style:condition="value()&gt;=0" style:apply-style-name="credit"/></number:number-style>"""
    cells = [cell(words, -5) for words in ("5.00", "5 EUR", "5 EUR DR", "(5)", "5-", "-5", "▲5")]
    data = opendocument(kind, table(*cells, cell("0.00", -0.001), cell("5", 5)), styles)
    assert text(data) == "-5.00 | -5 EUR | 5 EUR DR | (5) | 5- | -5 | ▲5 | 0.00 | 5"


@pytest.mark.parametrize("kind", ["spreadsheet", "text"])
def test_a_value_with_an_empty_text_is_a_notice_and_one_with_no_text_is_read(kind):
    cells = cell("a"), cell("", 12.5), cell("", 0), '<table:table-cell office:value="7"/>', "<table:table-cell/>"
    document = read_office(opendocument(kind, table(*cells)), "a")
    assert shown(document) == "a | | | 7"
    assert document.notices[0].endswith("not read: 1 value hidden by a number format")


def test_what_floats_over_a_covered_cell_is_read():
    covered = """<table:covered-table-cell office:value="9">
    <office:annotation><text:p>Check</text:p></office:annotation><text:p>9</text:p>
    <drawing:frame><drawing:text-box><text:p>Paid</text:p></drawing:text-box></drawing:frame>
    </table:covered-table-cell>"""
    data = opendocument("spreadsheet", table(cell("a"), covered, cell("c")))
    assert text(data) == "Paid\n\na | | c\n\nComment: (B1) Check"


def test_every_header_of_a_sheet_that_is_shown_is_read():
    logo = f"<drawing:image><office:binary-data>{base64.b64encode(png()).decode()}</office:binary-data></drawing:image>"
    master = f"""<style:master-page style:name="m">
    <style:header><text:p>Acme</text:p></style:header>
    <style:header-left style:display="false"><text:p>Unused</text:p></style:header-left>
    <style:header-first><text:p>Invoice<drawing:frame>{logo}</drawing:frame></text:p></style:header-first>
    <style:footer-left><text:p>VAT 1</text:p></style:footer-left></style:master-page>"""
    styles = '<style:style style:name="t" style:family="table" style:master-page-name="m"/>'
    data = opendocument("spreadsheet", table(cell("a")), styles, master)
    assert text(data) == "Acme\nInvoice\n<(255, 0, 0)>\na\n\nVAT 1"
