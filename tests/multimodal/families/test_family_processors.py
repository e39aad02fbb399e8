"""Each family's preprocessor against transformers' processor, and at the edges that transformers has not."""

import random

import numpy as np
import pytest
import transformers
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from tests.tiny_media import SEEING, WATCHING, built, film, noise, picture
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_multimodal import Clip, Picture, load, preprocessor_for
from treadle_multimodal.families.smolvlm import in_words
from treadle_types.errors import ModelError
from treadle_types.media import Audio, Image, Video

QWEN = {"min_pixels": 3136, "max_pixels": 12845056}  # as published


@pytest.fixture
def pair(name, tmp_path_factory):
    folder, _, theirs = built(name, tmp_path_factory.getbasetemp())
    return preprocessor_for(Checkpoint.open(folder).json), theirs


def configured(kind, settings=None, **config):
    files = {"config.json": {"model_type": kind, **config}, "preprocessor_config.json": settings or {}}
    return preprocessor_for(lambda name: files.get(name, {}))


def rows(ours, plan):
    return plan.text.count(plan.token or ours.placeholder)


def as_patches(pixels):
    """Frames in the layout of Qwen's processors: pairs of frames, then cells, then the patches of a cell."""
    pixels = np.concatenate([pixels, pixels[-1:]]) if len(pixels) % 2 else pixels
    cells = pixels.reshape(-1, 2, 3, pixels.shape[2] // 8, 2, 4, pixels.shape[3] // 8, 2, 4)
    return cells.transpose(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(-1, 96)


def assert_alike(name, theirs, found, text, pixels, key):
    assert theirs.tokenizer.encode(text) == list(found["input_ids"][0])
    expected, pixels = np.asarray(found[key]), as_patches(pixels) if name.startswith("qwen") else pixels
    if name.startswith("gemma4"):  # patches in reading order, and then padding
        side = 8 if name == "gemma4_unified" else 4
        pixels = pixels.reshape(3, pixels.shape[2] // side, side, -1, side).transpose(1, 3, 2, 4, 0)
        expected = expected[np.asarray(found["image_position_ids"])[..., 0] >= 0]
    assert np.abs(pixels - expected.reshape(pixels.shape)).max() < 1e-5


@pytest.mark.parametrize("name", SEEING)
def test_pictures_match(name, pair):
    ours, theirs = pair
    for width, height in [(56, 56), (83, 50), (41, 130), (301, 203), (9, 12), (500, 20)]:
        image = picture(width, height)
        (loaded,) = load(Image(image))
        plan, found = ours.plan(loaded, "high"), theirs(images=[[image]], text=[ours.placeholder], return_tensors="np")
        if name == "lighton_ocr" and min(found["image_sizes"][0]) < 14:  # for which transformers writes no token
            assert rows(ours, plan) > 0
            continue
        assert_alike(name, theirs, found, plan.text, ours.tensors(loaded, plan)["pixels"], "pixel_values")


@pytest.mark.parametrize("name", WATCHING)
def test_videos_match(name, pair, tmp_path):
    ours, theirs = pair
    for width, height, rate in [(70, 44, 2), (30, 90, 3), (12, 6, 1)]:
        media = film(path := tmp_path / f"{width}.mov", width, height, 5, rate)
        clip, smol = load(Video(path)), name == "smolvlm"
        plan = ours.plan_video(clip, "high")
        found = theirs(text=["<video>" if smol else ours.video_placeholder], return_tensors="pt", **media)
        pixels = ours.video_tensors(clip, plan)["pixels"]
        assert_alike(name, theirs, found, plan.text, pixels, "pixel_values" if smol else "pixel_values_videos")


@pytest.mark.parametrize("name", ["qwen2_audio"])
def test_sounds_match(name, pair):
    ours, theirs = pair
    for seconds in (0.03, 0.5, 1.2371, 1.25, 2):
        sound = load(Audio(samples := noise(seconds), rate=16000))
        plan, found = ours.plan_audio(sound), theirs(audio=[samples], text=["<|AUDIO|>"], sampling_rate=16000)
        tensors = ours.audio_tensors(sound, plan)
        assert theirs.tokenizer.encode(plan.text) == list(found["input_ids"][0])
        assert tensors["frames"][0] == np.sum(found["feature_attention_mask"])
        np.testing.assert_allclose(tensors["mel"][0].T, found["input_features"][0], atol=1e-3)


@pytest.mark.parametrize("name", ["gemma4"])
def test_gemma_4_spectrograms_match(name, pair):
    ours, theirs = pair
    for seconds in (0.03, 0.0401, 0.5, 1.2371):
        sound = load(Audio(samples := noise(seconds), rate=16000))
        plan, found = ours.plan_audio(sound), theirs(audio=[samples], text=["<|audio|>"], return_tensors="np")
        assert theirs.tokenizer.encode(plan.text) == list(found["input_ids"][0])
        expected = found["input_features"][found["input_features_mask"]]
        np.testing.assert_allclose(ours.audio_tensors(sound, plan)["mel"], expected, atol=1e-3)
    with pytest.raises(ModelError, match="preemphasis"):
        configured("gemma4", {"preemphasis": 0.97}, audio_config={})


def test_gemma_4_grids_match_at_published_settings_and_keep_to_a_budget():
    ours, seeded = configured("gemma4", vision_config={}), random.Random(0)
    for _ in range(500):
        shown = Picture(None, 0, *(int(2 ** seeded.uniform(0, 13)) for _ in range(2)))
        for detail, tokens in {"low": 70, "auto": 280}.items():
            expected = get_aspect_ratio_preserving_size(shown.height, shown.width, 16, 9 * tokens, 3)
            assert ours.plan(shown, detail).grid == expected[::-1]
        assert 0 < rows(ours, ours.plan(shown, "high", budget := seeded.randint(1, 300))) <= budget


def test_qwen_grids_match_at_published_settings():
    ours, theirs, seeded = (
        configured("qwen2_5_vl", QWEN),
        transformers.Qwen2VLImageProcessorPil(**QWEN),
        random.Random(0),
    )
    for _ in range(300):
        width, height = (int(2 ** seeded.uniform(5.5, 13)) for _ in range(2))
        assert 4 * rows(ours, ours.plan(Picture(None, 0, width, height), "high")) == theirs.get_number_of_image_patches(
            height, width
        )


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "idefics3", "mistral3"])
def test_detail_and_budgets_are_honoured_at_any_shape(kind):
    settings = QWEN if kind == "qwen2_5_vl" else {"size": {"longest_edge": 2048}}
    ours = configured(kind, settings, vision_config={"image_size": 512, "patch_size": 16}, scale_factor=4)
    photo = Picture(None, 0, 4032, 3024)
    low, auto, high = (rows(ours, ours.plan(photo, detail)) for detail in ("low", "auto", "high"))
    assert low <= 256 < auto <= min(high, 2560)
    assert 200 < rows(ours, ours.plan(photo, "high", 500)) <= 500
    for size in [(1, 1), (1, 90_000), (90_000, 3), (640, 480)]:
        for budget in (64, 200, 1000):
            assert 0 < rows(ours, ours.plan(Picture(None, 0, *size), "high", budget)) <= budget


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_a_long_video_keeps_to_its_budget(kind):
    ours, clip = configured(kind, QWEN), Clip(None, 1920, 1080, 600.0, [5.0 * i for i in range(119)])
    counts = [ours.plan_video(clip, "auto", budget).text.count("<|video_pad|>") for budget in (None, 2000)]
    assert 5000 < counts[0] <= 12288 and 1500 < counts[1] <= 2000


def test_unevenly_spaced_frames_keep_their_true_times():
    ours = configured("qwen2_5_vl", QWEN, vision_config={"tokens_per_second": 2})
    plan = ours.plan_video(Clip(None, 56, 56, 100.0, [0, 1, 2, 3, 90, 91]), "auto")
    positions = ours.rope_positions(14, [(plan, range(1, 13))])
    assert positions[[1, 5, 9, 13], 0].tolist() == [1, 5, 181, 182]


@pytest.mark.parametrize("name", ["llava", "llava-padded", "gemma3", "qwen3_vl", "smolvlm", "lighton_ocr"])
def test_a_long_strip_makes_small_tensors(name, pair):
    (strip,) = load(Image(picture(60_000, 1)))
    assert pair[0].tensors(strip, pair[0].plan(strip, "auto"))["pixels"].nbytes < 10 << 20


def test_llava_sees_the_ends_of_a_long_picture():
    ours, pixels = configured("llava"), np.zeros((400, 100, 3), np.uint8)
    pixels[:40] = pixels[-40:] = 255
    (receipt,) = load(Image(pixels))
    middle_column = ours.tensors(receipt, ours.plan(receipt, "auto"))["pixels"][0, 0, :, 112]
    assert min(middle_column[5], middle_column[-5]) > 1 > -1 > middle_column[112]


@pytest.mark.parametrize("kind", ["smolvlm", "qwen3_vl", "gemma3", "llava", "mistral3"])
@pytest.mark.parametrize(
    "settings", [{"image_std": 0}, {"image_mean": [1, 2]}, {"resample": 9}, {"rescale_factor": "x"}]
)
def test_unusable_settings_are_a_model_error(kind, settings):
    with pytest.raises(ModelError, match="unusable"):
        configured(kind, settings)


def test_numbers_are_spelled_as_in_training():
    spelled = {7: "seven", 40: "forty", 64: "sixty-four", 300: "three hundred", 115: "one hundred and fifteen"}
    spelled |= {2048: "two thousand and forty-eight", 1101: "one thousand, one hundred and one"}
    assert {number: in_words(number) for number in spelled} == spelled
