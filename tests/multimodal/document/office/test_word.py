import docx
import pytest
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml.ns import nsdecls

from tests.multimodal.document.office.samples import append, paragraph, run, saved, text, word
from treadle_multimodal.document.office import read_office


def table(*rows):
    return f"<w:tbl>{''.join(rows)}</w:tbl>"


def row(*cells, properties=""):
    cells = [cell if cell.startswith("<w:tc>") else f"<w:tc>{paragraph(cell)}</w:tc>" for cell in cells]
    return f"<w:tr><w:trPr>{properties}</w:trPr>{''.join(cells)}</w:tr>"


def cell(*lines):
    return f"<w:tc>{''.join(map(paragraph, lines))}</w:tc>"


def mark(kind, content=""):
    return f'<w:r><w:fldChar w:fldCharType="{kind}">{content}</w:fldChar></w:r>'


def control(content):
    return f'<w:sdt><w:sdtPr><w:alias w:val="Name"/></w:sdtPr><w:sdtContent>{content}</w:sdtContent></w:sdt>'


def moved(words, position, properties=""):
    return f'<w:r><w:rPr><w:position w:val="{position}"/>{properties}</w:rPr><w:t>{words}</w:t></w:r>'


def item(words, list_id, level=0):
    numbering = f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="{list_id}"/></w:numPr>'
    return f"<w:p><w:pPr>{numbering}</w:pPr>{run(words)}</w:p>"


def with_part(document, kind, content, content_type="application/xml"):
    for key, relationship in list(document.part.rels.items()):
        if relationship.reltype.endswith(kind):
            del document.part.rels[key]
    part = Part(PackURI(f"/word/{kind}.xml"), content_type, content.encode(), document.part.package)
    return document.part.relate_to(part, f"http://schemas.openxmlformats.org/officeDocument/2006/relationships/{kind}")


BOX = f"<w:pict><v:shape><v:textbox><w:txbxContent>{paragraph('Boxed')}</w:txbxContent></v:textbox></v:shape></w:pict>"
CHECK_BOX = '<w:ffData><w:checkBox><w:default w:val="0"/><w:checked/></w:checkBox></w:ffData>'
ENTRIES = '<w:listEntry w:val="EUR"/><w:listEntry w:val="GBP"/>'
CHOICE = f'<w:ffData><w:ddList><w:result w:val="1"/>{ENTRIES}</w:ddList></w:ffData>'
SUPERSCRIPT = '<w:vertAlign w:val="superscript"/>'
CASES = {
    "raised text": (f"<w:p>{run('4,250')}{moved('1', 6)}{run('10')}{moved('6', '2.5pt')}</w:p>", "4,250 1 10 6"),
    "a raised ending": (f"<w:p>{run('1')}{moved('s', 6)}{moved('t', 6)}</w:p>", "1st"),
    "text off its line by a little": (f"<w:p>{run('4,')}{moved('25', 2)}{moved('0', -6)}</w:p>", "4,250"),
    "a raised line": (f"<w:p>{moved('4,', 6)}{moved('250', 6)}{moved('1', 6, SUPERSCRIPT)}</w:p>", "4,250 1"),
    "moved text": (f"<w:p><w:moveFrom>{run('b')}</w:moveFrom>{run('a')}<w:moveTo>{run('b')}</w:moveTo></w:p>", "ab"),
    "a deleted paragraph mark": (f"<w:p><w:pPr><w:rPr><w:del/></w:rPr></w:pPr>{run('1')}</w:p>{paragraph('2')}", "12"),
    "deleted and inserted rows": (
        table(row("a", "1"), row("b", "2", properties="<w:del/>"), row("c", "3", properties="<w:ins/>")),
        "a | 1\nc | 3",
    ),
    "content controls": (control(table(control(row("a", f"<w:tc><w:p>{control(run('1'))}</w:p></w:tc>")))), "a | 1"),
    "a text box with its copy": (
        f'<w:p>{run("Before")}<w:r><mc:AlternateContent><mc:Choice Requires="wps">{BOX}</mc:Choice>'
        f"<mc:Fallback>{BOX}</mc:Fallback></mc:AlternateContent></w:r>{run(' after')}</w:p>",
        "Before after\n\nBoxed",
    ),
    "a field within a field": (
        f"<w:p>{mark('begin')}<w:r><w:instrText>IF</w:instrText></w:r>{mark('begin')}{mark('separate')}{run('x')}"
        f"{mark('end')}{mark('separate')}{run('Paid')}{mark('end')}</w:p>",
        "Paid",
    ),
    "a field with no end": (f"<w:p>{mark('begin')}</w:p>{paragraph('a')}", "a"),
    "a form": (f"<w:p>{mark('begin', CHECK_BOX)}{mark('end')}{run(' ☐ ')}{mark('begin', CHOICE)}</w:p>", "[x] [ ] GBP"),
    "a link": (
        f'<w:p><w:hyperlink w:anchor="a">{run("See")}</w:hyperlink><w:fldSimple>{run(" 3")}</w:fldSimple></w:p>',
        "See 3",
    ),
    "a row that starts late": (table(row("a", "b"), row("1", properties='<w:gridBefore w:val="1"/>')), "a | b\n| 1"),
    "merged rows": (
        table(row("a", "1"), row(f"<w:tc><w:tcPr><w:vMerge/></w:tcPr>{paragraph('a')}</w:tc>", "2")),
        "a | 1\n| 2",
    ),
    "a table in a cell": (
        table(row("Kit", f"<w:tc>{paragraph('Parts')}{table(row('Bolt', '2'))}</w:tc>"), row("Total", "9")),
        "Kit | Parts\n\nBolt | 2\n\nTotal | 9",
    ),
    "two addresses": (table(row(cell("Acme", "Leeds"), cell("Mill", "York"))), "Acme\nLeeds\n\nMill\nYork"),
    "stacked totals": (table(row(cell("Net", "Tax"), cell("10.00", "2.00"))), "Net | 10.00\nTax | 2.00"),
    "a bar or a tab in a cell": (
        table(row("a|b", f"<w:tc><w:p>{run('$')}<w:r><w:tab/></w:r>{run('5')}</w:p></w:tc>")),
        r"a\|b | $ 5",
    ),
}


@pytest.mark.parametrize(("xml", "expected"), CASES.values(), ids=CASES)
def test_a_document_is_read_as_word_shows_it(xml, expected):
    assert text(word(xml)) == expected


def test_lists_count_by_level_and_start_again():
    levels = "".join(
        f'<w:lvl w:ilvl="{level}"><w:start w:val="1"/><w:numFmt w:val="{style}"/><w:lvlText w:val="{label}"/></w:lvl>'
        for level, (style, label) in enumerate([("upperRoman", "%1."), ("lowerLetter", "%1(%2)")])
    )
    restart = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="9"/></w:lvlOverride>'
    lists = "".join(
        f'<w:num w:numId="{n}"><w:abstractNumId w:val="0"/>{extra}</w:num>' for n, extra in [(1, ""), (2, restart)]
    )
    definition = f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>'
    with_part(
        document := docx.Document(), "numbering", f"<w:numbering {nsdecls('w')}>{definition}{lists}</w:numbering>"
    )
    append(document, "".join(item("x", *at) for at in [(1, 0), (1, 1), (1, 1), (1, 0), (1, 1), (2, 0)]))
    append(document, table(row(f"<w:tc>{item('', 2)}</w:tc>", "Bolts")))
    assert text(saved(document)) == "I. x\nI(a) x\nI(b) x\nII. x\nII(a) x\nIX. x\n\nX. | Bolts"


def test_a_footnote_follows_the_text_unless_its_mark_is_deleted():
    notes = "".join(f'<w:footnote w:id="{n}">{paragraph(words)}</w:footnote>' for n, words in [(2, "Old"), (3, "Net")])
    with_part(document := docx.Document(), "footnotes", f"<w:footnotes {nsdecls('w')}>{notes}</w:footnotes>")
    old, new = (f'<w:r><w:footnoteReference w:id="{n}"/></w:r>' for n in (2, 3))
    append(document, f"<w:p>{run('250')}<w:del>{old}</w:del>{new}</w:p>")
    assert text(saved(document)) == "250 [1]\n\n[1] Net"


def test_only_headers_in_use_are_read():
    section = (document := docx.Document()).sections[0]
    section.header.paragraphs[0].text = "Every"
    section.first_page_header.paragraphs[0].text = "First"
    assert text(saved(document)) == "Every"
    section.different_first_page_header_footer = True
    assert text(saved(document)) == "First\n\nEvery"


def test_html_that_word_would_import_is_read():
    key = with_part(document := docx.Document(), "aFChunk", "<p>Müller <b>GmbH</b></p>", "text/html")
    assert text(saved(append(document, f'<w:altChunk r:id="{key}"/>'))) == "Müller GmbH"


@pytest.mark.parametrize(("head", "kind"), [("", "text/html"), ("Content-Type: text/html\n\n", "message/rfc822")])
def test_imported_html_is_read_in_its_declared_charset(head, kind):
    key = with_part(document := docx.Document(), "aFChunk", "", kind)
    document.part.related_parts[key]._blob = f'{head}<meta charset="iso-8859-15"><p>5 €</p>'.encode("iso-8859-15")
    assert text(saved(append(document, f'<w:altChunk r:id="{key}"/>'))) == "5 €"


def test_an_embedded_object_is_a_notice():
    data = word(
        '<w:p><w:r><w:object><o:OLEObject xmlns:o="urn:schemas-microsoft-com:office:office"/></w:object></w:r></w:p>'
    )
    assert read_office(data, "a").notices == ["a: not read: 1 embedded object"]
