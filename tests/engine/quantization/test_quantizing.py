"""How quantizing uses threads, and what a long load shows."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.engine.driving import load
from tests.engine.weights.test_loading import logits
from tests.tiny import tiny_checkpoint
from treadle_engine import progress
from treadle_engine.quantization import quantize
from treadle_engine.quantization.formats import MatrixFormat


@pytest.mark.parametrize("number", ["int8", "int4"])
def test_no_small_operation_is_spread_over_threads_that_spin(monkeypatch, number):
    counts, rotate, usual = [], quantize.rotate, torch.get_num_threads()
    monkeypatch.setattr(quantize, "rotate", lambda x: counts.append(torch.get_num_threads()) or rotate(x))
    quantize.quantize(torch.randn(2048, 256), MatrixFormat(number, 2048, 256))
    assert counts == [1] * 4
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == usual


@pytest.mark.parametrize("terminal", [False, True])
def test_only_a_long_load_shows_progress(tmp_path, monkeypatch, capsys, terminal):
    tiny_checkpoint(tmp_path, num_hidden_layers=1)
    capsys.readouterr()
    logits(tmp_path)
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(progress, "TERMINAL_DELAY_SECONDS" if terminal else "LOG_INTERVAL_SECONDS", 0)
    logits(tmp_path, quantization="int8")
    shown = capsys.readouterr().err
    assert "Loading weights" in shown and ("\r" in shown) == terminal
    assert terminal or "\nQuantizing weights: " in shown


def test_a_load_through_transformers_shows_progress(tmp_path, monkeypatch, capsys):
    tiny_checkpoint(tmp_path, num_hidden_layers=1)
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    with load(tmp_path, fallback=True):
        assert "Loading weights" in capsys.readouterr().err
