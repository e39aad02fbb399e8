"""Latent attention's expanded form, in whole models against transformers. The tiny ones expand from 38 rows on."""

import pytest
import torch

from tests.engine.backends.accelerated import triton_backend
from tests.engine.models.test_families import CASES, TOKENS, load, our_logprobs, their_logprobs
from tests.tiny import tiny_checkpoint
from treadle_engine.backends.select import substitute_backend
from treadle_engine.scheduling.plan import Chunk, StepPlan

PREFILL = (0, 45, 88)  # the second chunk also expands the tokens of the first


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder, (family, config) = tmp_path_factory.mktemp("latent"), CASES["deepseek_v3"]
    theirs = tiny_checkpoint(folder, family, **config | {"num_hidden_layers": 1})
    return folder, their_logprobs(theirs, TOKENS)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_long_chunks_match_transformers(tiny, backend):
    model = load(tiny[0], backend=backend)
    assert model.decoder.layers[0].mixer.up.expand_from == 38
    assert (our_logprobs(model, TOKENS, prefill=PREFILL) - tiny[1]).abs().max() < 1e-3


def test_a_deterministic_model_gives_the_same_bits_however_it_is_chunked(tiny):
    model = load(tiny[0], deterministic=True)
    assert torch.equal(our_logprobs(model, TOKENS, prefill=PREFILL), our_logprobs(model, TOKENS))


def test_one_graph_expands_the_sequences_that_fit_and_absorbs_the_rest(tiny, monkeypatch):
    if not triton_backend().platform.interpreted:
        pytest.skip("the stand-in for graphs runs under the interpreter")
    from tests.engine.backends.triton.graphs import with_graphs
    from treadle_engine.backends.triton import latent, worklist
    from treadle_engine.backends.triton.backend import TritonBackend

    monkeypatch.setattr(latent, "MAX_TOKENS_PER_ROW", 1)
    chosen, chooses = [], worklist.ExpandedSequences.chooses
    monkeypatch.setattr(
        worklist.ExpandedSequences, "chooses", lambda *given: chosen.append(chooses(*given)) or chosen[-1]
    )
    with substitute_backend(TritonBackend(with_graphs(monkeypatch))):
        model = load(tiny[0], step_tokens=80)
    model.allocate(10)
    for end, expected in ((40, [True, True]), (80, [True, False])):
        model.forward(
            StepPlan([Chunk(TOKENS[end - 40 : end], end - 40, pages) for pages in ([5, 2, 7, 8, 9], [0, 3, 6, 1, 4])])
        )
        assert chosen[-1].tolist() == expected
        assert (model.head(range(80)).log_softmax(-1) - tiny[1][end - 40 : end].repeat(2, 1)).abs().max() < 1e-3
