"""PP-OCR on onnxruntime: one network finds the lines of text in a picture, and another reads each line."""

from treadle_multimodal.document.ppocr.reader import PPOCRReader

__all__ = ["PPOCRReader"]
