"""Readers of Word, Excel, PowerPoint and OpenDocument files, HTML and CSV. Each loads its library when first used."""

from treadle_multimodal.document.office.delimited import read_delimited
from treadle_multimodal.document.office.detection import detect_format, detect_xml_format, is_html
from treadle_multimodal.document.office.readers import read_office

__all__ = ["detect_format", "detect_xml_format", "is_html", "read_delimited", "read_office"]
