"""Architectures with no spec, which run through transformers' own modules."""

import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.engine import driving
from tests.engine.quantization.test_published import FP8, fp8, rewrite
from tests.tiny import randomize_vectors, tiny_checkpoint
from tests.tiny_media import (
    TEXT,
    VIT,
    assert_chats_alike,
    gemma3,
    gemma4,
    ids,
    picture,
    processor,
    save,
    template,
    their_inputs,
    tokenizer,
)
from treadle import LLM, Image, MediaError, ModelError

SMALL = {"vocab_size": 301, "hidden_size": 48, "num_hidden_layers": 2, "initializer_range": 0.2, "eos_token_id": 2}
CAUSAL = {
    "gpt2": {"num_attention_heads": 3, "bos_token_id": 1},  # learned positions
    "bloom": {"num_attention_heads": 3, "apply_residual_connection_post_layernorm": True},  # no stated context
    "falcon_mamba": {},  # a recurrent cache
    "openai-gpt": {"num_attention_heads": 3},  # no cache
    "recurrent_gemma": {"num_attention_heads": 3, "num_hidden_layers": 3},  # state in the module itself
    "rwkv": {"attention_hidden_size": 48, "intermediate_size": 64},  # a cache under another name
}
PROMPT = list(range(40, 81))


def causal(folder, family="gpt2"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL | CAUSAL[family])
    model = randomize_vectors(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder)
    tokens = tokenizer()
    tokens.chat_template = template()
    tokens.save_pretrained(folder)
    return model


def assert_generates_alike(llm, model, prompt):
    reply = llm.generate(prompt, max_tokens=6, temperature=0, ignore_eos=True, logprobs=True, prompt_logprobs=True)
    tokens = torch.tensor([[*prompt, *reply.token_ids]])
    with torch.no_grad():
        expected = model(tokens).logits[0, :-1].log_softmax(-1)
    assert reply.token_ids == expected[-6:].argmax(-1).tolist()
    ours = [*reply.prompt_logprobs, *(entry.logprob for entry in reply.logprobs)]
    assert ours == pytest.approx(expected.gather(1, tokens[0, 1:, None]).flatten().tolist(), abs=2e-3)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    causal(folder := tmp_path_factory.mktemp("gpt2"))
    return folder


@pytest.mark.parametrize("family", CAUSAL)
def test_a_causal_model_matches_at_every_position(family, tmp_path, caplog):
    model = causal(tmp_path, family)
    with caplog.at_level(logging.WARNING, "treadle"), LLM(str(tmp_path)) as llm:
        assert llm.info.fallback
        (notice,) = [record.message for record in caplog.records if record.name == "treadle"]
        assert family in notice and "runs through transformers" in notice
        for prompt in (PROMPT, PROMPT, [*PROMPT[:33], 7], [9]):
            assert_generates_alike(llm, model, prompt)


def test_requests_at_once_and_several_choices_get_their_own_answers(gpt2):
    with LLM(str(gpt2)) as llm:

        def answer(length):
            reply = llm.generate(PROMPT[:length], max_tokens=9, seed=length, n=2, ignore_eos=True)
            return [choice.token_ids for choice in reply.choices]

        alone = [answer(length) for length in (40, 3, 33, 17)]
        with llm.stream("Abandoned.", max_tokens=500, ignore_eos=True) as events:
            next(iter(events))
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(answer, (40, 3, 33, 17))) == alone
        assert alone[0][0] != alone[0][1]


@pytest.mark.parametrize("family", CAUSAL)
def test_a_short_request_takes_turns_with_a_long_one_and_changes_no_answer(family, tmp_path):
    causal(tmp_path, family)
    with driving.load(tmp_path) as engine:
        options, ended = {"ignore_eos": True, "logprobs": 0}, []
        alone = [driving.ask(engine, PROMPT, max_tokens=20, **options), driving.ask(engine, [7, 8], **options)]
        before = engine.stats.forward_passes
        with driving.together():
            long = driving.Call(engine, PROMPT, n=3, max_tokens=20, **options)
            short = driving.Call(engine, [7, 8], lambda _: ended.append(engine.stats.forward_passes), **options)
        for call, expected in zip((long, short), alone, strict=True):
            call.wait()
            assert all(answer.logprobs == expected.logprobs for answer in call.answers)
        assert ended[-1] - before <= 2 * len(alone[1].token_ids)
        driving.assert_idle(engine)


def test_beams_do_not_share_one_cache(gpt2):
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2)
    expected = model.generate(torch.tensor([PROMPT]), num_beams=3, max_new_tokens=6)[0, len(PROMPT) :]
    with LLM(str(gpt2)) as llm:
        assert llm.generate(PROMPT, beam_width=3, max_tokens=6).token_ids == expected.tolist()


def test_schemas_and_tools_are_enforced(gpt2):
    schema = {"type": "object", "properties": {"paid": {"type": "boolean"}, "size": {"enum": ["small", "large"]}}}
    schema |= {"required": ["paid", "size"], "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "order", "parameters": schema}}
    with LLM(str(gpt2), reader="none") as llm:
        assert llm.chat("Order.", schema=schema).parsed.keys() == {"paid", "size"}
        (call,) = llm.chat("Order.", tools=[tool], tool_choice="order", parallel_tool_calls=False).tool_calls
        assert call.arguments["size"] in ("small", "large")
        with pytest.raises(MediaError, match="only text"):
            llm.chat([Image(picture(20, 20))])


@pytest.mark.parametrize(
    "option", [{"quantization": "int8"}, {"backend": "native"}, {"kv_dtype": "int8"}, {"max_context": 5000}]
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(gpt2, option):
    with pytest.raises(ModelError, match=next(iter(option))):
        LLM(str(gpt2), **option)


def changed(source, folder, **config):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return str(folder)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"model_type": "longt5"}, "neither a causal"),
        ({"n_layer": 3}, "lacks the weight"),
        ({"n_inner": 7}, "has shape"),
    ],
)
def test_a_config_that_does_not_fit_is_a_model_error(gpt2, tmp_path, config, cause):
    with pytest.raises(ModelError, match=cause):
        LLM(changed(gpt2, tmp_path, **config))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8])
@pytest.mark.parametrize("scale", ["scale", "scale_weight", "weight_scaler", None])
@pytest.mark.parametrize("config", [{}, {"quantization_config": {"quant_method": "unheard_of"}}])
def test_quantized_weights_with_no_quantizer_are_refused_whatever_their_scales_are_called(
    gpt2, tmp_path, dtype, scale, config
):
    changed(gpt2, tmp_path, **config)
    weights, layer = load_file(gpt2 / "model.safetensors"), "transformer.h.0.mlp.c_fc"
    weights[f"{layer}.weight"] = (weights[f"{layer}.weight"] * 100).to(dtype)
    weights |= {f"{layer}.{scale}": torch.tensor(0.01)} if scale else {}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ModelError, match=rf"quantized in a way.*{layer}\.weight is stored as"):
        LLM(str(tmp_path))


def in_fp8(folder, **sizes):
    tiny_checkpoint(
        folder, "starcoder2", **{"num_hidden_layers": 1, "intermediate_size": 64, "num_attention_heads": 6} | sizes
    )
    tokenizer().save_pretrained(folder)
    return rewrite(folder, FP8, fp8)


@pytest.mark.parametrize("has_gpu", [False, True])
def test_fp8_weights_are_loaded_as_floats_and_need_no_kernel_from_the_hub(tmp_path, monkeypatch, has_gpu):
    from transformers.quantizers import quantizer_finegrained_fp8

    monkeypatch.setattr(quantizer_finegrained_fp8, "is_torch_xpu_available", lambda: has_gpu)
    model = in_fp8(tmp_path)
    with LLM(str(tmp_path), device="cpu") as llm:
        assert_generates_alike(llm, model, PROMPT)


def test_fp8_blocks_that_transformers_would_misplace_are_refused(tmp_path):
    in_fp8(tmp_path, intermediate_size=48)
    with pytest.raises(ModelError, match=r"c_proj\.weight ends in part of a block"):
        LLM(str(tmp_path))


def test_fp8_without_accelerate_names_the_extra_before_the_weights_are_needed(tmp_path, monkeypatch):
    in_fp8(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    monkeypatch.setattr("transformers.utils.is_accelerate_available", lambda: False)
    with pytest.raises(ModelError, match=r"needs accelerate.*treadle\[fallback\]"):
        LLM(str(tmp_path))


def test_integer_masks_and_positions_are_not_taken_for_quantized_weights(gpt2, tmp_path):
    changed(gpt2, tmp_path)
    buffers = {"h.0.attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.uint8), "position_ids": torch.arange(8)[None]}
    weights = load_file(gpt2 / "model.safetensors") | {f"transformer.{name}": one for name, one in buffers.items()}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with LLM(str(tmp_path)) as llm:
        assert_generates_alike(llm, transformers.AutoModelForCausalLM.from_pretrained(gpt2), PROMPT)


def test_pickled_weights_are_not_read(gpt2, tmp_path):
    changed(gpt2, tmp_path)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="safetensors"):
        LLM(str(tmp_path))


OWN_CODE = """
import pathlib, transformers
pathlib.Path({mark!r}).touch()
class OwnConfig(transformers.GPT2Config):
    model_type = "own"
class OwnModel(transformers.GPT2LMHeadModel):
    config_class = OwnConfig
"""


def test_a_checkpoints_own_code_runs_only_when_trusted(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    folder, mark = changed(gpt2, tmp_path / "model", model_type="own", auto_map=classes), tmp_path / "ran"
    (tmp_path / "model" / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    with pytest.raises(ModelError, match="trust_remote_code"):
        LLM(folder)
    assert not mark.exists()
    with LLM(folder, trust_remote_code=True) as llm:
        assert_generates_alike(llm, transformers.AutoModelForCausalLM.from_pretrained(gpt2), PROMPT)
    assert mark.exists()


def llava_next():
    """Its processor pads the tiles of a prompt's pictures to one count."""
    tokens, grids = tokenizer(["<image>"]), {"image_grid_pinpoints": [[56, 112], [112, 56], [168, 112]]}
    sizes = {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}
    config = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VIT | {"model_type": "clip_vision_model"}}
    settings = {"patch_size": 7, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    images, chat = transformers.LlavaNextImageProcessorPil(**sizes, **grids), template(image="<image>")
    theirs = processor("LlavaNextProcessor", images, tokens, chat_template=chat, **settings)
    return "llava_next", config | grids | ids(tokens, image_token_index="<image>"), theirs


def gemma3_with_mish():
    """Its processor marks the tokens of pictures, which see each other. Only transformers has its activation."""
    family, config, theirs = gemma3()
    config["text_config"]["hidden_activation"] = "mish"
    return family, config, theirs


def mllama():
    """A picture is one token, and its processor says which of the text attends to it."""
    tokens = tokenizer(["<|image|>", "<|python_tag|>"])
    tokens.bos_token = "<|im_start|>"
    images = transformers.MllamaImageProcessorPil(size={"height": 28, "width": 28}, max_image_tiles=4)
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_global_layers": 1}
    vision |= {"attention_heads": 2, "image_size": 28, "patch_size": 7}
    vision |= {"vision_output_dim": 64, "intermediate_layers_indices": [0]}
    config = {"text_config": TEXT | {"cross_attention_layers": [1]}, "vision_config": vision}
    theirs = processor("MllamaProcessor", images, tokens, chat_template=template(image="<|image|>"))
    return "mllama", config | ids(tokens, image_token_index="<|image|>"), theirs


@pytest.mark.parametrize("make", [llava_next, gemma3_with_mish, mllama])
def test_a_vision_language_model_matches(make, tmp_path):
    family, config, theirs = make()
    model, pictures = save(tmp_path, family, config, theirs), [picture(100, 50, 1), picture(90, 160, 2)]
    inputs = their_inputs(theirs, ["image", "and", "image", "Say."], images=[pictures])
    with LLM(str(tmp_path)) as llm:
        assert llm.info.fallback
        for _ in range(2):
            assert_chats_alike(llm, [Image(pictures[0]), "and", Image(pictures[1]), "Say."], model, inputs)
        assert_chats_alike(llm, "Words alone.", model, their_inputs(theirs, ["Words alone."]))
        assert llm.chat([Image(pictures[0]), "<image><start_of_image>"], max_tokens=1).token_ids


def test_gemma_4_also_sees_through_transformers(tmp_path, monkeypatch):
    family, config, theirs = gemma4(large=True)
    model, pictures = save(tmp_path, family, config, theirs), [picture(100, 50, 1), picture(90, 160, 2)]
    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", lambda *_, **__: theirs)  # without torchvision
    inputs = their_inputs(theirs, ["image", "and", "image", "Say."], images=[pictures])
    with LLM(str(tmp_path), fallback=True) as llm:
        assert llm.info.fallback
        assert_chats_alike(llm, [Image(pictures[0]), "and", Image(pictures[1]), "Say."], model, inputs)


def test_a_model_whose_processor_cannot_load_still_reads_text(tmp_path):
    save(tmp_path, *llava_next())
    (tmp_path / "processor_config.json").unlink()
    with LLM(str(tmp_path)) as llm:
        assert llm.chat("Words.", max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
        with pytest.raises(MediaError, match="transformers cannot load"):
            llm.chat([Image(picture(20, 20))])


@pytest.mark.slow
def test_gpt2_as_published():
    name = "openai-community/gpt2"
    with LLM(name) as llm:
        assert llm.info.fallback
        assert llm.generate("The capital of France is", choices=[" Paris", " Rome"]).text == " Paris"
        prompt = transformers.AutoTokenizer.from_pretrained(name).encode("One, two, three, four,")
        assert_generates_alike(llm, transformers.AutoModelForCausalLM.from_pretrained(name), prompt)
