"""A PP-OCR model's files: the makers' own settings are honoured, and damaged ones are refused."""

import shutil

import numpy as np
import pytest

from treadle_multimodal.document.ppocr import PPOCRReader
from treadle_multimodal.document.ppocr.settings import DetectorSettings, RecognizerSettings, read_settings
from treadle_types.errors import ModelError

# In the form that the makers export: with anchors, steps for training, and characters that look like other types.
DETECTOR = """
Hpi:
  backend_configs:
    paddle_infer:
      trt_dynamic_shapes: &id001
        x: [[1, 3, 32, 32]]
    tensorrt:
      dynamic_shapes: *id001
PreProcess:
  transform_ops:
  - DecodeImage: {channel_first: false, img_mode: BGR}
  - DetLabelEncode: null
  - DetResizeForTest: {resize_long: 960}
  - NormalizeImage: {mean: [0.1, 0.2, 0.3], order: hwc, scale: 1./255., std: [0.5, 0.4, 0.1]}
  - ToCHWImage: null
  - KeepKeys: {keep_keys: [image, shape]}
PostProcess: {box_thresh: 0.45, max_candidates: 3000, name: DBPostProcess, thresh: 0.2, unclip_ratio: 1.4}
"""
RECOGNIZER = """
PreProcess:
  transform_ops:
  - DecodeImage: {channel_first: false, img_mode: RGB}
  - MultiLabelEncode: {gtc_encode: NRTRLabelEncode}
  - RecResizeImg: {image_shape: [3, 32, 320]}
  - KeepKeys: {keep_keys: [image, label_ctc]}
PostProcess:
  name: CTCLabelDecode
  character_dict:
  - ''''
  - 1
  - =
  - ~
  - \\
  - \u3000
  - "\\u2028"
"""
RED = np.array([[[255, 0, 0]]], np.uint8)


def test_the_detectors_settings_are_honoured(tmp_path):
    (tmp_path / "inference.yml").write_text(DETECTOR)
    settings = read_settings(tmp_path, DetectorSettings)
    assert (settings.thresh, settings.box_thresh, settings.unclip_ratio) == (0.2, 0.45, 1.4)
    assert settings.tensor(RED).ravel() == pytest.approx([-0.2, -0.5, 7.0])


def test_the_recognizers_settings_are_honoured(tmp_path):
    (tmp_path / "inference.yml").write_text(RECOGNIZER, encoding="utf-8")
    settings = read_settings(tmp_path, RecognizerSettings)
    assert settings.character_dict == ["'", "1", "=", "~", "\\", "\u3000", "\u2028"]
    assert settings.line.image_shape[1] == 32
    assert settings.tensor(RED).ravel() == pytest.approx([1, -1, -1])


@pytest.fixture
def folder(reader_folder, tmp_path):
    return shutil.copytree(reader_folder, tmp_path / "model")


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [
        ("det/inference.onnx", None, "cannot load .*det/inference.onnx"),
        ("det/inference.onnx", "version https://git-lfs", "cannot load .*det/inference.onnx"),
        ("det/inference.yml", None, "cannot read .*det/inference.yml"),
        ("det/inference.yml", "a: [", "cannot read .*det/inference.yml"),
        ("det/inference.yml", "", "needs PreProcess"),
        ("det/inference.yml", RECOGNIZER, "name: .*DBPostProcess"),
        ("det/inference.yml", DETECTOR.replace("1./255.", "1/0"), "NormalizeImage.scale"),
        ("det/inference.yml", DETECTOR.replace("thresh: 0.2", "thresh: nan"), "thresh"),
        ("det/inference.yml", DETECTOR.replace("DetLabelEncode", "Sharpen"), "the step Sharpen is not supported"),
        ("rec/inference.yml", RECOGNIZER.replace("32,", "48,"), "classes, but its settings list 7 characters"),
    ],
    ids=range(10),
)
def test_a_damaged_file_is_named_in_one_line(folder, file, content, complaint):
    (folder / file).unlink()
    if content is not None:
        (folder / file).write_text(content, encoding="utf-8")
    with pytest.raises(ModelError, match=complaint) as raised:
        PPOCRReader(folder / "det", folder / "rec")
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(("source", "target"), [("det", "rec"), ("rec", "det")])
def test_a_network_of_the_other_kind_is_refused(folder, source, target):
    shutil.copy(folder / source / "inference.onnx", folder / target)
    with pytest.raises(ModelError, match=f"{target}/inference.onnx"):
        PPOCRReader(folder / "det", folder / "rec")
