"""Office files for tests.

The files in `saved/` are those of `invoice`, `ledger` and `deck`, as LibreOffice 7.4 saves them with
`soffice --headless --convert-to FORMAT`.
"""

import io
import zipfile
from datetime import date
from pathlib import Path

import docx
import pptx
import xlsxwriter
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from PIL import Image
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE
from pptx.util import Cm

from treadle_multimodal.document.office import read_office

SAVED = Path(__file__).parent / "saved"
ODF_PREFIXES = "office text table style drawing".split()


def png(colour="red"):
    Image.new("RGB", (60, 40), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def shown(document):
    """A document's text, with each picture as the colour of its first pixel."""
    return "\n".join(
        block if isinstance(block, str) else f"<{Image.open(io.BytesIO(block)).convert('RGB').getpixel((0, 0))}>"
        for section in document.sections
        for block in section.blocks
    )


def text(data):
    return shown(read_office(data, "file"))


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def zipped(parts):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return file.getvalue()


def parts_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def edited(data, part, old, new):
    parts = parts_of(data)
    assert old.encode() in parts[part]
    return zipped({**parts, part: parts[part].replace(old.encode(), new.encode())})


def run(words, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{words}</w:t></w:r>'


def paragraph(words):
    return f"<w:p>{run(words)}</w:p>"


def append(document, xml):
    others = (
        'xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006" xmlns:v="urn:schemas-microsoft-com:vml"'
    )
    for element in list(parse_xml(f"<w:body {nsdecls('w', 'r')} {others}>{xml}</w:body>")):
        document.element.body.sectPr.addprevious(element)
    return document


def word(xml):
    return saved(append(docx.Document(), xml))


def workbook(fill, **options):
    with xlsxwriter.Workbook(file := io.BytesIO(), {"in_memory": True, **options}) as book:
        fill(book, book.add_worksheet("Totals"))
    return file.getvalue()


def opendocument(kind, body, styles="", masters=""):
    namespaces = " ".join(f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ODF_PREFIXES)
    namespaces += ' xmlns:number="urn:oasis:names:tc:opendocument:xmlns:datastyle:1.0"'
    content = f"<office:automatic-styles>{styles}</office:automatic-styles>"
    content += f"<office:body><office:{kind}>{body}</office:{kind}></office:body>"
    masters = f"<office:master-styles>{masters}</office:master-styles>"
    return zipped(
        {
            "mimetype": f"application/vnd.oasis.opendocument.{kind}",
            "META-INF/manifest.xml": "<manifest/>",
            "content.xml": f"<office:document-content {namespaces}>{content}</office:document-content>",
            "styles.xml": f"<office:document-styles {namespaces}>{masters}</office:document-styles>",
        }
    )


def invoice():
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Northwind Paper Ltd"
    document.sections[0].footer.paragraphs[0].text = "VAT GB 123"
    document.add_picture(io.BytesIO(png()))
    title = document.add_paragraph("Invoice no\tA-17")
    document.add_comment(title.runs, "Check this", author="")
    change = 'w:author="a" w:date="2024-01-01T00:00:00Z"'
    append(
        document,
        f'<w:p>{run("Due in ")}<w:del w:id="1" {change}><w:r><w:delText>14</w:delText></w:r></w:del>'
        f'<w:ins w:id="2" {change}>{run("30")}</w:ins>{run(" days")}{run(" or never", "<w:vanish/>")}</w:p>',
    )
    table = document.add_table(4, 4)
    rows = [("Item", "Qty", "Debit", "Credit"), ("Bolts", "10", "20.00", ""), ("Delivery", "", "", "5.00")]
    for row, values in zip(table.rows, [*rows, ("Total", "", "20.00", "5.00")], strict=True):
        for cell, value in zip(row.cells, values, strict=True):
            cell.text = value
    table.cell(3, 0).merge(table.cell(3, 1))
    for term in ("Pay by transfer", "Quote the number"):
        document.add_paragraph(term, "List Number")
    document.add_paragraph("No returns", "List Bullet")
    document.add_paragraph("Paid 4,250").add_run("1").font.superscript = True
    return saved(document)


def ledger():
    def fill(book, sheet):
        sheet.set_header("&LNorthwind && Co&RPage &P of &N")
        sheet.set_column("A:F", 20)
        sheet.set_column("C:C", 20, None, {"hidden": True})
        sheet.write_row("A1", ["Code", "Date", "Cost", "Debit", "Credit", "Rate"])
        money = book.add_format({"num_format": '"$"#,##0.00;("$"#,##0.00)'})
        sheet.write("A2", 7, book.add_format({"num_format": "000"}))
        sheet.write_datetime("B2", date(2024, 3, 5), book.add_format({"num_format": "d mmm yyyy"}))
        sheet.write_row("C2", [99, 1234.565], money)
        sheet.write("F2", 0.075, book.add_format({"num_format": "0.0%"}))
        sheet.write("A3", "Draft")
        sheet.set_row(2, None, None, {"hidden": True})
        sheet.write("A4", "Müller")
        sheet.write("E4", -5, money)
        sheet.merge_range("A6:B6", "Total")
        sheet.write_formula("D6", "=D2", money, 1234.565)
        sheet.write_comment("E4", "A refund")
        sheet.insert_image("H1", "logo.png", {"image_data": io.BytesIO(png())})
        sheet.insert_textbox("A9", "Pay in 30 days")
        book.add_worksheet("Rates").hide()
        book.add_worksheet("Notes").write("B2", True)

    return workbook(fill)


def deck():
    presentation = pptx.Presentation()
    slide = presentation.slides.add_slide(presentation.slide_layouts[5])
    slide.shapes.title.text = "Offer"
    table = slide.shapes.add_table(2, 3, Cm(1), Cm(12), Cm(15), Cm(3)).table
    for index, value in enumerate(["Item", "Debit", "Credit", "Delivery", "", "5.00"]):
        table.cell(*divmod(index, 3)).text = value
    group = slide.shapes.add_group_shape()
    group.shapes.add_textbox(Cm(9), Cm(6), Cm(5), Cm(1)).text = "A-17"
    group.shapes.add_textbox(Cm(1), Cm(6), Cm(5), Cm(1)).text = "Number"
    slide.shapes.add_picture(io.BytesIO(png()), Cm(1), Cm(9))
    slide.notes_slide.notes_text_frame.text = "Mention the discount"
    hidden = presentation.slides.add_slide(presentation.slide_layouts[5])
    hidden.shapes.title.text = "Old offer"
    hidden.element.set("show", "0")
    values = CategoryChartData()
    values.categories = ["North", "South"]
    values.add_series("Sales", (12.5, 30))
    last = presentation.slides.add_slide(presentation.slide_layouts[6])
    last.shapes.add_chart(XL_CHART_TYPE.COLUMN_CLUSTERED, Cm(1), Cm(1), Cm(15), Cm(10), values)
    return saved(presentation)
