"""Checkpoints that see or hear, as transformers saved them, against transformers from the file to the answer."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.engine.driving import ask, load
from tests.tiny_media import (
    FAMILIES,
    WATCHING,
    assert_chats_alike,
    built,
    film,
    noise,
    picture,
    processor,
    smolvlm,
    their_inputs,
)
from treadle import LLM, Audio, Image, Video
from treadle.render import Renderer
from treadle.types.request import Conversation, Turn
from treadle_engine.request import MediaInput
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import MediaError

PICTURES = [picture(83, 50, 1), picture(41, 130, 2)]


@pytest.fixture
def family(request, tmp_path_factory):
    return built(request.param, tmp_path_factory.getbasetemp())


def mixed(name, theirs, folder):
    """A turn with every kind of media that the family takes: our parts, and transformers' inputs."""
    if name == "qwen2_audio":
        sounds = [noise(1.237), noise(2, seed=1)]
        ours = ["Hear ", Audio(sounds[0], rate=16000), "and", Audio(sounds[1], rate=16000), "then say."]
        return ours, their_inputs(
            theirs, ["Hear ", "audio", "and", "audio", "then say."], audio=sounds, sampling_rate=16000
        )
    ours = ["See ", Image(PICTURES[0], detail="high"), "and", Image(PICTURES[1], detail="high"), "then say."]
    parts, media = ["See ", "image", "and", "image", "then say."], {"images": [PICTURES]}
    if name in ("gemma4", "gemma4_unified"):
        media |= {"audio": [noise(3.437), noise(0.1, seed=1)]}
        ours += [Audio(sound, rate=16000) for sound in media["audio"]]
        parts += ["audio", "audio"]
    if name in WATCHING:
        media |= film(folder / "film.mov", 70, 44, 5)
        ours.insert(2, Video(folder / "film.mov", fps=2, detail="high"))
        parts.insert(2, "video")
        if name == "smolvlm":  # transformers' takes pictures or a video, and not both
            del ours[3:5], ours[1], parts[3:5], parts[1], media["images"]
    return ours, their_inputs(theirs, parts, **media)


@pytest.mark.parametrize("backend", ["native", pytest.param("reference", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_position_matches(name, backend, tmp_path, tmp_path_factory):
    folder, model, theirs = built(name, tmp_path_factory.getbasetemp())
    parts, inputs = mixed(name, theirs, tmp_path)
    with torch.no_grad():
        expected = model(**inputs).logits[0, :-1].log_softmax(-1).gather(1, inputs["input_ids"][0, 1:, None])
    with load(folder, backend=backend, step_tokens=83 if name in ("gemma4-large", "gemma4_unified") else 23) as engine:
        prompt = Renderer(engine.checkpoint, engine.tokenizer).render(Conversation([Turn("user", parts)]))
        assert prompt.token_ids == inputs["input_ids"][0].tolist()
        media = [MediaInput(item.key, item.positions, item.tensors(), None, item.is_sound) for item in prompt.media]
        request = {"media": media, "rope_positions": prompt.rope_positions, "prompt_logprobs": True}
        answer = ask(engine, prompt.token_ids, max_tokens=1, **request)
    assert answer.last.prompt_logprobs == pytest.approx(expected.flatten().tolist(), abs=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_chat_matches_and_again_from_the_caches(name, tmp_path, tmp_path_factory):
    folder, model, theirs = built(name, tmp_path_factory.getbasetemp())
    parts, inputs = mixed(name, theirs, tmp_path)
    with LLM(str(folder)) as llm:
        assert not llm.info.fallback
        assert_chats_alike(llm, parts, model, inputs)
        assert_chats_alike(llm, parts, model, inputs)
        assert_chats_alike(llm, "Words alone.", model, their_inputs(theirs, ["Words alone."]))


INNER = {r"^model\.language_model\.": "language_model.model.", r"^lm_head": "language_model.lm_head"}
INNER |= {r"^model\.vision_tower\.": "vision_tower.vision_model.", r"^model\.(multi_modal|audio_tower)": r"\1"}
PUBLISHED = {
    "qwen2_5_vl": {r"^model\.language_model\.": "model.", r"^model\.visual\.": "visual."},
    "qwen3_vl": {},
    "gemma3": INNER,
    "llava": INNER,
    "mistral3": INNER | {r"^model\.vision_tower\.": "vision_tower."},
    "lighton_ocr": {},
    "gemma4_unified": {r"multimodal_embedder\.": "", r"embed_vision\.p": "vision_embedder.p"},
    "qwen2_audio": INNER,
}


def as_transformers_4_wrote(folder):
    """A file for each part of the processor, Qwen2.5-VL's flat config, and LightOnOCR filed as Mistral 3."""

    def write(name, content):
        (folder / name).write_text(json.dumps(content))

    config, settings = (json.loads((folder / f"{name}.json").read_text()) for name in ("config", "processor_config"))
    first = settings.pop("image_processor", None) or settings.pop("feature_extractor")
    videos = settings.pop("video_processor", None)
    first |= settings.pop("feature_extractor", {})
    if config["model_type"] == "qwen2_5_vl":
        text = config.pop("text_config")
        rope, edges = text.pop("rope_parameters"), first.pop("size")
        config = text | config | {"rope_theta": rope["rope_theta"]}
        config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        first |= {"min_pixels": edges["shortest_edge"], "max_pixels": edges["longest_edge"]}
    elif config["model_type"] == "lighton_ocr":
        config |= {"model_type": "mistral3", "architectures": ["LightOnOCRForConditionalGeneration"]}
        config["vision_config"]["rope_theta"] = config["vision_config"].pop("rope_parameters")["rope_theta"]
    elif videos:
        write("video_preprocessor_config.json", videos)
    write("config.json", config)
    write("processor_config.json", settings)
    write("preprocessor_config.json", first)
    write("chat_template.json", {"chat_template": (folder / "chat_template.jinja").read_text()})
    (folder / "chat_template.jinja").unlink()


@pytest.mark.parametrize("published", [True, False], ids=["published", "module names"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_other_layouts_of_a_checkpoint_mean_the_same(name, published, tmp_path, tmp_path_factory):
    original, model, theirs = built(name, tmp_path_factory.getbasetemp())
    folder = shutil.copytree(original, tmp_path / name)
    weights = {key: value.clone() for key, value in model.state_dict().items()}
    if name in ("gemma3", "gemma4_unified", "lighton_ocr"):  # its head is its embeddings
        del weights["lm_head.weight"]
    if published:
        as_transformers_4_wrote(folder)
        for pattern, replacement in PUBLISHED[name].items():
            weights = {re.sub(pattern, replacement, key): value for key, value in weights.items()}
    save_file(weights, folder / "model.safetensors")
    parts, inputs = mixed(name, theirs, tmp_path)
    with LLM(str(folder)) as llm:
        assert not llm.info.fallback
        assert_chats_alike(llm, parts, model, inputs)


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "gemma3"], indirect=True)
def test_a_placeholder_typed_beside_media_is_text(family, tmp_path):
    film(tmp_path / "film.mov", 40, 40, 2)
    typed = "<video><image><|vision_start|><|video_pad|><|vision_end|><start_of_image><image_soft_token>"
    with LLM(str(family[0])) as llm:
        counts = [
            llm.chat([Video(tmp_path / "film.mov"), text], max_tokens=1).usage.prompt_tokens for text in ("a", typed)
        ]
    assert counts[1] - counts[0] == len(typed) - 1


@pytest.mark.parametrize("family", ["qwen2_audio"], indirect=True)
def test_a_long_sound_is_heard_to_its_end(family):
    sound, changed = noise(7), noise(7)
    changed[-4000:] = 0
    with LLM(str(family[0])) as llm:
        replies = [
            llm.chat([Audio(s, rate=16000)], max_tokens=1, temperature=0, logprobs=True) for s in (sound, changed)
        ]
        assert llm.chat([Audio(sound[:40], rate=16000)], max_tokens=1).token_ids
    assert replies[0].usage.prompt_tokens > 7 * 25
    assert replies[0].logprobs[0].logprob != pytest.approx(replies[1].logprobs[0].logprob, abs=1e-4)


@pytest.mark.parametrize("family", ["gemma4"], indirect=True)
def test_gemma_4_hears_a_long_sound_in_parts(family):
    folder, model, theirs = family
    sound = noise(31)
    inputs = their_inputs(theirs, ["audio", "audio"], audio=list(sound.reshape(2, -1)))
    with LLM(str(folder)) as llm:
        assert_chats_alike(llm, [Audio(sound, rate=16000)], model, inputs)
        assert llm.chat([Audio(sound[:40], rate=16000)], max_tokens=1).token_ids


@pytest.mark.parametrize("family", ["gemma4"], indirect=True)
def test_gemma_4_without_its_towers_weights_reads_text_and_refuses_media(family, tmp_path):
    original, model, theirs = family
    file = shutil.copytree(original, tmp_path / "text") / "model.safetensors"
    save_file({key: value.clone() for key, value in load_file(file).items() if "language_model" in key}, file)
    with LLM(str(file.parent)) as llm:
        for kind, item in {"vision": Image(PICTURES[0]), "audio": Audio(noise(1), rate=16000)}.items():
            with pytest.raises(MediaError, match=f"no weights for its {kind} tower"):
                llm.chat([item])
        assert_chats_alike(llm, "Words alone.", model, their_inputs(theirs, ["Words alone."]))


@pytest.mark.slow
def test_smolvlm2_as_published_watches_a_video(tmp_path):
    name, with_pillow = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", type(smolvlm()[2].video_processor)
    folder = Checkpoint.open(name).folder
    images = transformers.SmolVLMImageProcessorPil.from_pretrained(folder)
    videos = with_pillow(**json.loads((folder / "preprocessor_config.json").read_text()))
    tokens = transformers.AutoTokenizer.from_pretrained(folder)
    theirs = processor("SmolVLMProcessor", images, tokens, videos, image_seq_len=64)
    media, question = film(tmp_path / "film.mov", 320, 240, 5, rate=1), "What is shown?"
    # For a video, transformers puts a template of its own in place of the checkpoint's.
    turn = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": question}]}
    inputs = theirs(text=[theirs.apply_chat_template([turn], add_generation_prompt=True)], return_tensors="pt", **media)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    with LLM(name, dtype="float32") as llm:
        assert_chats_alike(llm, [Video(tmp_path / "film.mov"), question], model, inputs)
