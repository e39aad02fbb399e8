"""Names in other libraries that have no public equivalent. An upgrade that moves one fails here, by name."""

import importlib
import logging
import urllib.request

import PIL.Image
import pypdfium2
import pytest
from lxml import etree

from treadle_multimodal.image.picture import FORMATS


@pytest.mark.parametrize("name", FORMATS)
def test_pillow_registers_a_reader_for_each_format(name):
    importlib.import_module(FORMATS[name][1])
    assert callable(PIL.Image.OPEN[name][0])


def test_the_logger_of_pdf_documents_is_the_one_that_is_filtered():
    assert logging.getLogger(pypdfium2.PdfDocument.__module__).filters


def test_urllib_has_the_base_of_its_http_handlers():
    assert callable(urllib.request.AbstractHTTPHandler.do_open)
    assert callable(urllib.request.AbstractHTTPHandler.do_request_)


def test_openpyxl_has_a_parser_of_rows():
    from openpyxl.worksheet._reader import CELL_TAG, ROW_TAG, VALUE_TAG, WorkSheetParser

    row = etree.Element(ROW_TAG, r="2", hidden="1")
    etree.SubElement(etree.SubElement(row, CELL_TAG, r="C2", s="4", t="s"), VALUE_TAG).text = "0"
    parser = WorkSheetParser(None, ["shared"], data_only=True)
    number, (cell,) = parser.parse_row(row)
    assert (number, cell["column"], cell["style_id"], cell["value"]) == (2, 3, 4, "shared")
    assert parser.row_dimensions["2"]["hidden"] == "1"
