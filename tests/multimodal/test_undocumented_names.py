"""Names in other libraries that have no public equivalent. An upgrade that moves one fails here, by name."""

import importlib
import logging
import urllib.request

import PIL.Image
import pypdfium2
import pytest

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
