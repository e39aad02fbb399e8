"""Quantized checkpoints written by their formats' own tools, against transformers on what those tools read back."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.models.test_families import CASES, TOKENS, load, our_logprobs, their_logprobs
from tests.tiny import SIZES, randomize_vectors, tiny_checkpoint
from tests.tiny_media import QWEN_3
from treadle_engine.backends.packing import packed_size
from treadle_types.errors import ModelError

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
SPARSE = {**WIDE, "moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2}


def check(folder, theirs):
    """In float32 the codes' values are multiplied exactly. Otherwise the inputs are rounded."""
    expected = their_logprobs(theirs, TOKENS)
    for backend in ("native", "reference"):
        assert (our_logprobs(load(folder, dtype="float32", backend=backend), TOKENS) - expected).abs().max() < 1e-2
    ours = load(folder, dtype="float16")
    assert 1e-4 < (our_logprobs(ours, TOKENS) - expected).abs().median() < 0.04
    return ours


def check_size(folder):
    """The quantized matrices in memory, against their tensors in the file. A row has 4 bytes more at any width."""
    stored = sum(
        tensor.nbytes
        for name, tensor in load_file(folder / "model.safetensors").items()
        if "_proj" in name and "bias" not in name
    )
    forms = [form for form in load(folder).decoder.parts.loader.forms if form.coding]
    assert 0.4 * stored < sum(packed_size(form) - 4 * form.experts * form.rows for form in forms) < 1.15 * stored


def rewrite(folder, config, convert):
    """Replaces each projection by what `convert` makes of it. Returns transformers' model of the values meant."""
    from transformers import AutoModelForCausalLM

    file = folder / "model.safetensors"
    packed, plain = {}, {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, weight in plain.items():
        if name.endswith(("_proj.weight", "_proj_with_mqa.weight")):
            tensors, plain[name] = convert(weight, name)
            packed |= {name.removesuffix("weight") + key: tensor.contiguous() for key, tensor in tensors.items()}
        else:
            packed[name] = weight
    save_file({name: tensor.contiguous() for name, tensor in plain.items()}, folder / "plain")
    (folder / "plain").replace(file)
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    save_file(packed, folder / "packed")
    (folder / "packed").replace(file)
    describe(folder, config)
    return theirs


def compress(folder, model, scheme):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
    from transformers import AutoModelForCausalLM

    name, changes = scheme
    scheme = preset_name_to_scheme(name, ["Linear"])
    arguments = scheme.weights = scheme.weights.model_copy(update=changes)
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    for layer in layers.values():
        bands, groups = (*layer.weight_scale.shape, 1)[:2]
        blocks = layer.weight.data.unflatten(1, (groups, -1)).unflatten(0, (bands, -1))
        low, high, overall = blocks.amin((1, 3)), blocks.amax((1, 3)), None
        if hasattr(layer, "weight_global_scale"):
            overall = layer.weight_global_scale.data = generate_gparam(low.min(), high.max())
        for key, values in zip(("scale", "zero_point"), calculate_qparams(low, high, arguments, overall), strict=True):
            if (parameter := getattr(layer, f"weight_{key}", None)) is not None:
                parameter.data = values.view(parameter.shape).to(parameter.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    plain = AutoModelForCausalLM.from_pretrained(folder)
    compressor.compress_model(model)
    save_file({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, folder / "packed")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    for name, layer in layers.items():
        plain.get_submodule(name).weight.data = layer.weight.data.float()
    (folder / "packed").replace(folder / "model.safetensors")
    return plain


SCHEMES = {
    "W8A8": ("W8A8", {}),
    "W8A8-zero-points": ("W8A8", {"symmetric": False}),
    "W8A16": ("W8A16", {}),
    "W4A16": ("W4A16", {"group_size": 32}),
    "W4A16-zero-points": ("W4A16_ASYM", {}),
    "W4A8": ("W4A8", {}),
    "FP8": ("FP8", {}),
    "FP8-by-row": ("FP8_DYNAMIC", {}),
    "FP8-blocks": ("FP8_BLOCK", {"block_structure": [32, 64]}),
    "MXFP4": ("MXFP4A16", {}),
    "NVFP4": ("NVFP4A16", {}),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors(tmp_path, scheme):
    theirs = compress(tmp_path, tiny_checkpoint(tmp_path, "qwen2", **WIDE), SCHEMES[scheme])
    if scheme == "NVFP4":  # the tool reads it back in bfloat16
        assert (our_logprobs(load(tmp_path), TOKENS) - their_logprobs(theirs, TOKENS)).abs().mean() < 0.01
    else:
        assert check(tmp_path, theirs).quantization == "compressed-tensors"
    check_size(tmp_path)


@pytest.mark.parametrize("strategy", ["tensor", "channel"])
def test_latent_attention_with_int8_weights(tmp_path, strategy):
    config = CASES["deepseek_v3"][1] | {"num_hidden_layers": 1}
    check(
        tmp_path,
        compress(tmp_path, tiny_checkpoint(tmp_path, "deepseek_v3", **config), ("W8A8", {"strategy": strategy})),
    )


def describe(folder, config):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": config}))


def test_nvfp4_as_model_optimizers_releases_name_and_describe_it(tmp_path):
    compress(tmp_path, tiny_checkpoint(tmp_path, **WIDE), SCHEMES["NVFP4"])
    expected, weights = our_logprobs(load(tmp_path), TOKENS), {}
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        renamed = name.removesuffix("_packed").replace("global_scale", "scale_2")
        weights[renamed] = 1 / tensor if "global" in name else tensor.clone()
    save_file(weights, tmp_path / "model.safetensors")
    algorithm, producer = {"quant_algo": "NVFP4", "group_size": 16}, {"producer": {"name": "modelopt"}}
    named = ({"quant_method": "modelopt"}, {"quant_method": "modelopt_fp4"}, {"quant_library": "modelopt"})
    for config in (*named, producer, algorithm, algorithm | {"quant_method": None}, {"quantization": algorithm}):
        describe(tmp_path, config)
        ours = load(tmp_path)
        assert ours.quantization == "modelopt"
        assert (our_logprobs(ours, TOKENS) - expected).abs().max() < 1e-3


def test_model_optimizers_awq_is_refused_before_its_weights_are_needed(tmp_path):
    tiny_checkpoint(tmp_path, **WIDE)
    (tmp_path / "model.safetensors").unlink()
    describe(tmp_path, {"quantization": {"quant_algo": "W4A16_AWQ"}})
    with pytest.raises(ModelError, match="quant_algo='W4A16_AWQ' is not supported"):
        load(tmp_path)


def rounded(weight, bits, group):
    groups = weight.unflatten(1, (-1, group))
    scales = ((groups.amax(2) - groups.amin(2)) / (2**bits - 1)).half().float()
    zeros = (-groups.amin(2) / scales).round().clamp(0, 2**bits - 1)
    codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 2**bits - 1)
    return codes.flatten(1).long(), scales, zeros, ((codes - zeros[..., None]) * scales[..., None]).flatten(1)


def words(codes, bits, order=None):
    """Packs the last axis, as the formats' descriptions say."""
    codes = codes.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (codes << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def gptq(weight, bits=4, group=32, seed=None, less=True):
    order = torch.arange(weight.shape[1])
    if seed is not None:
        order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(seed))
    codes, scales, zeros, values = rounded(weight[:, order], bits, group)
    back = order.argsort()
    tensors = {
        "qweight": words(codes[:, back], bits).T,
        "qzeros": words(zeros.T - int(less), bits),
        "scales": scales.T.half(),
    }
    return tensors | {"g_idx": (back // group).int()}, values[:, back]


def awq(weight, name=None):
    codes, scales, zeros, values = rounded(weight, 4, 64)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T.half()}, values


@pytest.mark.parametrize(("family", "sizes"), [("llama", WIDE), ("qwen3_moe", SPARSE)], ids=["dense", "experts"])
@pytest.mark.parametrize(
    ("bits", "act_order", "version"), [(4, False, "gptq_v2"), (4, True, "gptq"), (8, False, "gptq")]
)
def test_gptq(tmp_path, family, sizes, bits, act_order, version):
    def convert(weight, name):
        # Layers that share an input share an order in real files, but only experts' halves have to.
        key = name.replace("up_proj", "gate_proj") if "experts" in name else name
        return gptq(weight, bits, seed=sum(key.encode()) if act_order else None, less=version == "gptq")

    tiny_checkpoint(tmp_path, family, **sizes)
    check(
        tmp_path,
        rewrite(
            tmp_path, {"quant_method": "gptq", "bits": bits, "group_size": 32, "checkpoint_format": version}, convert
        ),
    )
    check_size(tmp_path)


@pytest.mark.parametrize(("family", "sizes"), [("qwen2", WIDE), ("qwen3_moe", SPARSE)], ids=["dense", "experts"])
def test_awq(tmp_path, family, sizes):
    tiny_checkpoint(tmp_path, family, **sizes)
    check(tmp_path, rewrite(tmp_path, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}, awq))
    check_size(tmp_path)


def autoround(folder, monkeypatch, **scheme):
    """The tool, ready to round a tiny model's weights, and a copy of that model."""
    tool = pytest.importorskip("auto_round", reason="auto-round is not installed").AutoRound
    from transformers import AutoTokenizer

    monkeypatch.chdir(folder)  # where it leaves its working files
    sizes = {"hidden_size": 256, "num_hidden_layers": 1, "initializer_range": 0.04, "tie_word_embeddings": True}
    model = tiny_checkpoint(folder / "base", tokenizer=True, **WIDE | sizes)
    rounding = {"iters": 0, "disable_opt_rtn": True, "amp": False, "device_map": "cpu"}
    return tool(str(folder / "base"), AutoTokenizer.from_pretrained(folder / "base"), **rounding, **scheme), model


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "symmetric"), [("auto_gptq", False), ("auto_awq", False), ("auto_round", True)])
def test_checkpoints_that_autoround_wrote(tmp_path, monkeypatch, layout, symmetric):
    tool, theirs = autoround(tmp_path, monkeypatch, sym=symmetric, group_size=32)
    theirs.load_state_dict(tool.quantize()[0].state_dict())
    tool.save_quantized(str(tmp_path / "out"), format=layout)
    assert check(next((tmp_path / "out").rglob("config.json")).parent, theirs).quantization in ("gptq", "awq")


@pytest.mark.slow
def test_a_q4_k_m_file_that_autoround_wrote(tmp_path, monkeypatch):
    """It lays the file out with llama.cpp's converter, and unlike the `gguf` package it writes K-quants."""
    pytest.importorskip("sentencepiece", reason="the converter needs sentencepiece")
    tool, base = autoround(tmp_path, monkeypatch, scheme="GGUF:Q4_K_M")
    tool.quantize_and_save(str(tmp_path / "out"), format="gguf:q4_k_m")
    (file,) = tmp_path.rglob("*.gguf")
    check(file, type(base).from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32))


FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}


def fp8(weight, name=None):
    *stack, rows, columns = weight.shape
    scales = (1 + torch.rand(*stack, -(-rows // 32), -(-columns // 32))) * weight.abs().max() / 448
    spread = scales.repeat_interleave(32, -2).repeat_interleave(32, -1)[..., :rows, :columns]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def test_deepseek_with_fp8_in_blocks_that_do_not_divide_its_sizes(tmp_path):
    tiny_checkpoint(tmp_path, "deepseek_v3", **CASES["deepseek_v3"][1] | {"kv_lora_rank": 40, "num_hidden_layers": 2})
    check(tmp_path, rewrite(tmp_path, FP8, fp8))


@pytest.mark.parametrize("inner", [64, 96, 128], ids=["square gates and ups", "oblong", "square downs"])
def test_qwen3_vl_moe_in_fp8_whose_experts_and_scales_are_stacked_transposed(tmp_path, inner):
    from transformers import AutoConfig, AutoModelForImageTextToText

    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [6, 5, 5]}
    text = SIZES | SPARSE | {"moe_intermediate_size": inner, "head_dim": 32, "rope_parameters": rope}
    config = AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=QWEN_3 | {"out_hidden_size": 128})
    theirs, weights = randomize_vectors(AutoModelForImageTextToText.from_config(config)), {}
    for name, weight in theirs.state_dict().items():
        weights[name] = weight
        if ".experts." in name:
            tensors, values = fp8(weight.mT.contiguous())
            weights |= {key.replace("weight", name): tensor for key, tensor in tensors.items()}
            weight.copy_(values.mT)
    config.save_pretrained(tmp_path)
    describe(tmp_path, FP8)
    save_file(weights, tmp_path / "model.safetensors")
    assert check(tmp_path, theirs).quantization == "fp8"


def test_gpt_oss_as_published_in_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    theirs = tiny_checkpoint(tmp_path, "gpt_oss", **CASES["gpt_oss"][1] | WIDE)
    weights = {}
    for name, weight in theirs.state_dict().items():
        if name.endswith("_proj"):
            count, inputs, outputs = weight.shape
            blocks = weights[f"{name}_blocks"] = torch.randint(
                256, (count, outputs, inputs // 32, 16), dtype=torch.uint8
            )
            scales = weights[f"{name}_scales"] = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        else:
            weights[name] = weight
    save_file(weights, tmp_path / "model.safetensors")
    check(tmp_path, theirs)


@pytest.mark.parametrize(
    ("name", "damage", "complaint"),
    [
        ("g_idx", lambda tensor: tensor + 1000, "g_idx"),
        ("g_idx", lambda tensor: -tensor, "g_idx"),
        ("scales", lambda tensor: tensor[:-1], "scales"),
        ("scales", lambda tensor: tensor / 0, "not finite"),
        ("qzeros", lambda tensor: tensor[:, 1:], "qzeros"),
        ("qweight", lambda tensor: tensor.long(), "I64"),
    ],
)
def test_an_inconsistent_file_is_refused_by_name(tmp_path, name, damage, complaint):
    tiny_checkpoint(tmp_path, **WIDE)

    def convert(weight, layer):
        tensors, values = gptq(weight, seed=0)
        return tensors | ({name: damage(tensors[name])} if "down" in layer else {}), values

    rewrite(tmp_path, {"quant_method": "gptq", "bits": 4, "group_size": 32}, convert)
    with pytest.raises(ModelError, match=complaint):
        load(tmp_path)
    with pytest.raises(ModelError, match="already quantized"):
        load(tmp_path, quantization="int8")


def test_gptq_with_zero_points_of_zero(tmp_path):
    """GPTQModel writes the first format by taking a word of ones from each word of the second."""

    def convert(weight, name):
        weight[::5, :32].abs_()
        tensors, values = gptq(weight, less=False)
        return tensors | {"qzeros": tensors["qzeros"] - 0x11111111}, values

    tiny_checkpoint(tmp_path, **WIDE)
    check(tmp_path, rewrite(tmp_path, {"quant_method": "gptq", "bits": 4, "group_size": 32}, convert))


@pytest.mark.parametrize("bias", [0.0, 0.5])
def test_gptq_as_older_tools_left_it(tmp_path, bias):
    """Described by a file of its own, with a bias for each layer, and with some layers wider than the others."""
    tiny_checkpoint(tmp_path, **WIDE)

    def convert(weight, name):
        tensors, values = gptq(weight, 8 if "v_proj" in name else 4)
        return tensors | {"bias": torch.full((len(weight),), bias).half()}, values

    theirs = rewrite(tmp_path, None, convert)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    if bias:
        with pytest.raises(ModelError, match=r"proj\.bias"):
            load(tmp_path)
    else:
        assert check(tmp_path, theirs).quantization == "gptq"
