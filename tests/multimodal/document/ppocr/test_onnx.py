"""Zeroing a network's negligible weights leaves its answers as they were."""

import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageDraw, ImageFont

from treadle_multimodal.document.ppocr.onnx.network import OnnxNetwork
from treadle_multimodal.document.ppocr.onnx.weights import float_tensors, parse, without_negligible_weights


def subnormal_count(file):
    weights = np.frombuffer(b"".join(tensor.raw_data for tensor in float_tensors(parse(file))), "<f4")
    return np.count_nonzero(weights[abs(weights) < np.finfo(np.float32).tiny])


def test_no_weight_is_left_subnormal(reader_folder):
    file = (reader_folder / "det/inference.onnx").read_bytes()
    assert subnormal_count(file) > 0 == subnormal_count(without_negligible_weights(file))


@pytest.mark.parametrize(("part", "height"), [("det", 64), ("rec", 48)])
def test_a_network_gives_what_its_file_does(reader_folder, part, height):
    line = Image.new("RGB", (288, height), "white")
    ImageDraw.Draw(line).text((8, 4), "Total 1,234.56", "black", ImageFont.load_default(34))
    tensor = np.asarray(line, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1
    [expected] = onnxruntime.InferenceSession(reader_folder / part / "inference.onnx").run(None, {"x": tensor})
    assert expected.max() > 0.9
    assert abs(OnnxNetwork(reader_folder / part, 1)(tensor) - expected).max() < 1e-5
