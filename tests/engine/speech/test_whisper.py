import json
import shutil

import numpy as np
import pytest
import torch

from tests.sdk.cores.speech.recordings import clip, noise
from tests.tiny import randomize_vectors
from treadle import LLM, ModelError, RequestError
from treadle_engine.options import EngineOptions
from treadle_engine.speech.alignment import first_frames
from treadle_engine.speech.engine import SpeechEngine
from treadle_engine.speech.whisper import SlotStep, Whisper
from treadle_engine.speech.window_decode import SpeechTask, first_repeat_end
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_multimodal.audio import log_mel

TINY = "openai/whisper-tiny"


def random_whisper(folder, **config):
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"d_model": 48, "max_source_positions": 150, "max_target_positions": 64, "init_std": 0.15}
    sizes |= {"encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 80}
    sizes |= {"decoder_layers": 3, "decoder_attention_heads": 3, "decoder_ffn_dim": 72}
    model = randomize_vectors(WhisperForConditionalGeneration(WhisperConfig(**sizes | config)))
    model.save_pretrained(folder)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(Checkpoint.open(TINY).folder / file, folder / file)
    return model


def largest_difference(ours, theirs, mels, texts):
    """The windows share each step, after a first that reads three tokens of each."""
    for slot, mel in enumerate(mels):
        list(ours.encode(slot, mel))
    steps = [(0, 3), *((at, at + 1) for at in range(3, len(texts[0])))]
    logits = [ours.step([SlotStep(i, a, [(0, text[a:b])]) for i, text in enumerate(texts)]).copy() for a, b in steps]
    with torch.no_grad():
        expected = theirs(torch.tensor(np.stack(mels)).transpose(1, 2), decoder_input_ids=torch.tensor(texts)).logits
    return (torch.tensor(np.stack(logits, 1)).log_softmax(-1) - expected[:, 2:].log_softmax(-1)).abs().max()


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("config", [{}, {"num_mel_bins": 128, "vocab_size": 51866, "decoder_layers": 1}])
def test_random_weights_match_transformers(tmp_path, backend, config):
    theirs = random_whisper(tmp_path, **config)
    ours = Whisper(Checkpoint.open(tmp_path), EngineOptions(backend=backend, device="cpu"))
    mels = [log_mel(samples[:48000], ours.encoder.bands, 300) for samples in (clip("train"), noise(1, 0.1))]
    assert largest_difference(ours, theirs, mels, torch.randint(51000, (2, 20)).tolist()) < 2e-3


def test_drafts_that_branch_keep_their_own_pasts(tmp_path):
    theirs, rng = random_whisper(tmp_path), np.random.default_rng(0)
    ours = Whisper(Checkpoint.open(tmp_path), EngineOptions(device="cpu"))
    mel, texts = log_mel(clip("train")[:48000], 80, 300), [[]]
    list(ours.encode(1, mel))
    for at in range(40):
        drafts = [(rng.integers(len(texts)), [rng.integers(51000)]) for _ in range(rng.integers(2, 6))]
        texts = [texts[parent] + token for parent, token in drafts]
        logits = ours.step([SlotStep(1, at, drafts)])
    with torch.no_grad():
        expected = theirs(torch.tensor(mel.T).expand(len(texts), -1, -1), decoder_input_ids=torch.tensor(texts)).logits
    assert np.abs(logits - expected[:, -1].numpy()).max() < 2e-3


def test_the_real_checkpoint_matches_transformers():
    from transformers import WhisperForConditionalGeneration

    theirs, mel = WhisperForConditionalGeneration.from_pretrained(TINY), log_mel(clip("train"), 80)
    engine = SpeechEngine(TINY, EngineOptions(device="cpu"))
    vocabulary = engine.vocabulary
    text = engine.submit(SpeechTask(vocabulary.prompt_ids("")), mel, 1500, None).result()
    engine.close()
    generated = theirs.generate(torch.tensor(mel.T[None]))[0].tolist()
    assert (text.language, list(text.tokens)) == ("en", generated)
    tokens = [vocabulary.start, *vocabulary.task("en", False), *text.tokens]
    ours = Whisper(Checkpoint.open(TINY), EngineOptions(device="cpu"))
    assert largest_difference(ours, theirs, [mel], [tokens]) < 0.01


def test_alignment_matches_transformers():
    from transformers.models.whisper.generation_whisper import _dynamic_time_warping, _median_filter

    for seed, shape in enumerate([(9, 60), (30, 20), (1, 10)]):
        attention = np.random.default_rng(seed).standard_normal(shape).astype(np.float32)
        rows, frames = _dynamic_time_warping(-_median_filter(torch.tensor(attention)[None, None], 7)[0, 0].numpy())
        assert first_frames(attention) == frames[np.diff(rows, prepend=-1) > 0].tolist()


def test_a_loop_is_told_from_a_repetition():
    assert first_repeat_end([1, 2, *[3, 4, 5] * 9], span=24) == 5
    assert first_repeat_end([1, 2, *[3, 4, 5] * 4], span=24) == 0
    assert first_repeat_end([*range(20)] * 2, span=24) == 0


def test_a_model_that_never_stops_is_stopped(tmp_path):
    random_whisper(tmp_path, init_std=0.02, max_target_positions=448)
    engine = SpeechEngine(str(tmp_path), EngineOptions())
    text = engine.submit(
        SpeechTask(engine.vocabulary.prompt_ids("")), log_mel(clip("train")[:48000], 80, 300), 150, "en"
    )
    assert text.result().ending == "loop" and len(text.result().tokens) < 40
    engine.close()


def test_an_english_model_is_given_no_language_token(tmp_path):
    random_whisper(tmp_path, vocab_size=51864)
    with LLM(tmp_path) as llm:
        assert llm.transcribe(clip("train"), language="English").language == "en"
        assert llm._session._core.result().engine.vocabulary.task("en", False) == (50363,)
        for options in ({"language": "de"}, {"translate": True}):
            with pytest.raises(RequestError, match="knows only English"):
                llm.transcribe(clip("train"), **options)


def test_an_inconsistent_checkpoint_is_refused(tmp_path):
    random_whisper(tmp_path)
    with pytest.raises(ModelError, match="kv_cache_size must hold one window"):
        LLM(tmp_path, kv_cache_size=1000)
    (config := tmp_path / "config.json").write_text(json.dumps(json.loads(config.read_text()) | {"num_mel_bins": 128}))
    with pytest.raises(ModelError, match=r"conv1\.weight"):
        LLM(tmp_path)


def test_fp8_weights_are_counted_as_bytes(tmp_path):
    random_whisper(tmp_path, d_model=192)
    checkpoint, options = Checkpoint.open(tmp_path), {"dtype": "bfloat16", "backend": "reference", "device": "cpu"}
    plain, fp8 = (Whisper(checkpoint, EngineOptions(quantization=name, **options)) for name in (None, "fp8"))
    assert 0.5 < fp8.weight_bytes / plain.weight_bytes < 0.55
