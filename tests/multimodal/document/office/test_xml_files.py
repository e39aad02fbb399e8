"""Office files that are one XML document."""

import base64
import re

import pytest

import treadle
from tests.multimodal.document.office.samples import SAVED, opendocument, parts_of, shown, text
from treadle_multimodal.document.office import read_office
from treadle_types.errors import MediaError

SPREADSHEET = "urn:schemas-microsoft-com:office:spreadsheet"
EXCEL_XML = f"""<?xml version="1.0" encoding="windows-1252"?>
<?mso-application progid="Excel.Sheet"?>
<Workbook xmlns="{SPREADSHEET}" xmlns:ss="{SPREADSHEET}" xmlns:x="urn:schemas-microsoft-com:office:excel">
<Styles>
 <Style ss:ID="Default"><NumberFormat/></Style>
 <Style ss:ID="money"><NumberFormat ss:Format="Standard"/></Style>
 <Style ss:ID="bold" ss:Parent="money"><Font ss:Bold="1"/></Style>
 <Style ss:ID="day"><NumberFormat ss:Format="dd\\.mm\\.yyyy"/></Style>
 <Style ss:ID="time"><NumberFormat ss:Format="Short Time"/></Style>
</Styles>
<Worksheet ss:Name="Totals"><Table>
 <Column ss:Index="3" ss:Hidden="1"/><Column ss:StyleID="money" ss:Span="1"/>
 <Row>
  <Cell><Data ss:Type="String">Müller 007</Data><Comment><Data><B>Check</B> this</Data></Comment></Cell>
  <Cell ss:StyleID="day"><Data ss:Type="DateTime">2024-03-05T00:00:00.000</Data></Cell>
  <Cell><Data ss:Type="Number">99</Data></Cell>
  <Cell ss:Index="5"><Data ss:Type="Number">1234.565</Data></Cell>
 </Row>
 <Row ss:Hidden="1"><Cell><Data ss:Type="String">Draft</Data></Cell></Row>
 <Row>
  <Cell ss:MergeAcross="2"><ss:Data ss:Type="String">10<Sup>6</Sup></ss:Data></Cell>
  <Cell ss:StyleID="bold"><Data ss:Type="Number">-5</Data></Cell><Cell ss:Formula="=RC[-1]"/>
 </Row>
 <Row ss:Index="9">
  <Cell><Data ss:Type="Boolean">1</Data></Cell>
  <Cell ss:StyleID="time"><Data ss:Type="DateTime">1899-12-31T09:30:00.000</Data></Cell>
  <Cell ss:Index="4"><Data ss:Type="Number">n/a</Data></Cell>
 </Row>
</Table><x:WorksheetOptions><x:PageSetup><x:Header x:Data="&amp;LNorthwind"/></x:PageSetup></x:WorksheetOptions>
</Worksheet>
<Worksheet ss:Name="Rates"><x:WorksheetOptions><x:Visible>SheetHidden</x:Visible></x:WorksheetOptions></Worksheet>
</Workbook>"""


def flattened(parts, folder=""):
    """An OpenDocument file's parts as one document, with its pictures and charts in place."""

    def inside(xml):
        return re.fullmatch(r"<\?xml.*?>\s*<\S+([^>]*)>(.*)</[^>]*>\s*", xml.decode(), re.DOTALL).groups()

    def in_place(found):
        if found[1] == "object":
            return f"<draw:object>{flattened(parts, f'{found[2]}/')}</draw:object>"
        data = base64.b64encode(parts[found[2]]).decode()
        return f"<draw:image><office:binary-data>{data}</office:binary-data></draw:image>"

    namespaces, content = inside(parts[f"{folder}content.xml"])
    reference = r'<draw:(image|object) [^>]*?xlink:href="(?:\./)?([^"]*)"[^>]*?(?:/>|>.*?</draw:\1>)'
    styles = inside(parts[f"{folder}styles.xml"])[1]
    return f"<office:document{namespaces}>{styles}{re.sub(reference, in_place, content)}</office:document>"


@pytest.mark.parametrize("name", ["invoice.odt", "ledger.ods", "deck.odp"])
def test_a_flat_opendocument_file_is_read_as_the_zipped_one(name):
    flat = flattened(parts_of(data := (SAVED / name).read_bytes()))
    assert shown(read_office(flat, "a")) == shown(read_office(data, "a"))
    contents, expected = (treadle.read(source, reader="none") for source in (flat.encode(), data))
    assert (contents.text, contents.notices) == (expected.text, expected.notices)


def test_deleted_text_that_is_left_in_its_place_is_not_read():
    def marks(name):
        return (f'<text:change-{side} text:change-id="{name}"/>' for side in ("start", "end"))

    changes = "".join(
        f'<text:changed-region text:id="{name}"><text:{kind}/></text:changed-region>'
        for name, kind in [("a", "deletion"), ("b", "insertion"), ("c", "deletion")]
    )
    body = (
        "<text:p>Due in {}1<text:span>4</text:span>{}{}30{} days</text:p><text:p>Pay{} now</text:p>"
        "<text:list><text:list-item><text:p>or</text:p></text:list-item></text:list><text:p>never{}Thanks</text:p>"
    ).format(*marks("a"), *marks("b"), *marks("c"))
    data = opendocument("text", f"<text:tracked-changes>{changes}</text:tracked-changes>{body}")
    assert text(data) == "Due in 30 days\nPay\nThanks"


def test_controls_fields_notes_and_tables_in_shapes_are_read():
    prefixes = (
        'xmlns:form="urn:oasis:names:tc:opendocument:xmlns:form:1.0" '
        'xmlns:field="urn:openoffice:names:experimental:ooo-ms-interop:xmlns:field:1.0" '
        'xmlns:loext="urn:org:documentfoundation:names:experimental:office:xmlns:loext:1.0"'
    )
    cells = "".join(f"<loext:table-cell><text:p>{value}</text:p></loext:table-cell>" for value in ("Fee", "5"))
    body = f"""<text:section {prefixes}>
    <office:forms><form:form>
     <form:checkbox form:id="a" form:current-state="checked" form:label="Paid"/>
     <form:text xml:id="b" form:current-value="Ann"/>
    </form:form></office:forms>
    <text:p><drawing:control drawing:control="a"/>by<drawing:control drawing:control="b"/></text:p>
    <text:p>Signed <field:fieldmark field:type="vnd.oasis.opendocument.field.FORMCHECKBOX"/></text:p>
    <text:p>4,250<text:note><text:note-citation>1</text:note-citation>
     <text:note-body><text:p>Net</text:p></text:note-body></text:note></text:p>
    <text:section text:display="none"><text:p>Draft</text:p></text:section>
    <drawing:custom-shape><loext:table><loext:table-row>{cells}</loext:table-row></loext:table></drawing:custom-shape>
    </text:section>"""
    assert text(opendocument("text", body)) == "[x] Paid by Ann\nSigned [ ]\n4,250 [1]\n\nFee | 5\n\n[1] Net"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_excel_xml_file_is_read_as_it_is_shown(encoding):
    contents = treadle.read(EXCEL_XML.encode(encoding), reader="none")
    assert contents.text == (
        "Sheet Totals:\nNorthwind\n\nMüller 007 | 05.03.2024 | | 1,234.57\n10 6 | | -5.00\n\nTRUE | 9:30 | n/a\n\n"
        "Comment: (A1) Check this"
    )
    for notice in ("without their values, in E3", "1 hidden row, 1 hidden column", "sheet Rates is hidden"):
        assert notice in "".join(contents.notices)


@pytest.mark.parametrize(
    ("xml", "cause"),
    [
        ('<w:wordDocument xmlns:w="http://schemas.microsoft.com/office/word/2003/wordml"/>', "a Word 2003 XML"),
        ('<pkg:package xmlns:pkg="http://schemas.microsoft.com/office/2006/xmlPackage"/>', "a Word XML document"),
        (f'<!DOCTYPE a [<!ENTITY a "b">]><Workbook xmlns="{SPREADSHEET}">&a;</Workbook>', "declares XML entities"),
        (EXCEL_XML[:-50], "is damaged"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(xml, cause):
    with pytest.raises(MediaError, match=cause):
        treadle.read(xml.encode(), reader="none")


@pytest.mark.parametrize("xml", ['<document id="1">a</document>', f'Use <Workbook xmlns="{SPREADSHEET}">'])
def test_other_xml_stays_as_it_is(xml):
    assert treadle.read(xml.encode(), reader="none").text == xml
