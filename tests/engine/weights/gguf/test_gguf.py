"""GGUF files written by the `gguf` package, against transformers on what that package reads back."""

import gguf
import numpy as np
import pytest
import torch

from tests.engine import driving
from tests.engine.models.test_families import TOKENS, load, our_logprobs, their_logprobs
from tests.tiny import tiny_checkpoint
from treadle import LLM
from treadle.render.templates.discovery import find_templates, resolve_template_source
from treadle_engine.backends.cpu import runnable_isas
from treadle_engine.backends.native import NativeBackend
from treadle_engine.backends.packing import packed_size
from treadle_engine.quantization.formats import MatrixFormat
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.gguf.blocks import BLOCKS
from treadle_engine.weights.rows import WeightRows
from treadle_types.errors import ModelError

SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "head_dim": 64,
    "initializer_range": 0.05,
}
# Where a block's float16 scales are, and values for them.
SCALES = {
    "Q2_K": (80, [4e-3, 6e-3]),
    "Q3_K": (108, [1e-3]),
    "Q4_K": (0, [2e-4, 1.5e-3]),
    "Q5_K": (0, [1e-4, 1.5e-3]),
    "Q6_K": (208, [4e-5]),
    "IQ4_NL": (0, [7e-4]),
    "IQ4_XS": (0, [4e-5]),
}
TEXT = "Hello  world,\n\tit's 12345.6 € — naïve 日本語 🙂<|im_end|> x=y+1;\r\n"


def quantized(weight, kind):
    """The package writes no K- or I-quants, so those are random bytes with scales of a sensible size."""
    number = gguf.GGMLQuantizationType[kind]
    if kind in SCALES:
        (at, scales), (weights, size) = SCALES[kind], gguf.GGML_QUANT_SIZES[number]
        random = np.random.default_rng(weight.size)
        data = random.integers(256, size=(weight.size // weights, size), dtype=np.uint8)
        factors = random.uniform(0.5, 1.2, (len(data), 1)) * random.choice([-1, 1], (len(data), 1))
        data[:, at : at + 2 * len(scales)] = (factors * scales).astype(np.float16).view(np.uint8)
        data = data.reshape(*weight.shape[:-1], -1)
    else:
        data = gguf.quantize(weight, number)
    return data, number, gguf.dequantize(data, number)


def write(file, model, architecture, kind_of, split_max_tensors=0, **fields):
    """As llama.cpp's converter lays a model out. The model is left with the values that the file holds."""
    config, writer = model.config, gguf.GGUFWriter(file, architecture, split_max_tensors=split_max_tensors)
    known = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], config.num_hidden_layers)
    sizes = {
        "block_count": config.num_hidden_layers,
        "context_length": 512,
        "embedding_length": 256,
        "feed_forward_length": 256,
        "head_count": 4,
        "head_count_kv": 2,
        "key_length": 64,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": 1e4,
    }
    for key, value in (sizes | fields).items():
        getattr(writer, f"add_{key}")(value)
    tensors = {}
    for name, weight in model.named_parameters():
        if name.endswith("experts.gate_up_proj"):
            layer = name.split(".")[2]
            tensors[f"blk.{layer}.ffn_gate_exps.weight"], tensors[f"blk.{layer}.ffn_up_exps.weight"] = (
                weight.data.chunk(2, 1)
            )
        elif name.endswith("experts.down_proj"):
            tensors[f"blk.{name.split('.')[2]}.ffn_down_exps.weight"] = weight.data
        else:
            tensors[names.get_name(name, (".weight", ".bias"))] = weight.data
    for name, weight in tensors.items():
        order = torch.arange(len(weight))
        if architecture == "llama" and name.endswith(("attn_q.weight", "attn_k.weight")):
            order = order.view(-1, 2, 32).transpose(1, 2).flatten()
        if weight.ndim == 1 or "ffn_gate_inp" in name:
            writer.add_tensor(name, weight.numpy() + (architecture == "gemma3"))
        else:
            data, number, values = quantized(weight[order].numpy(), kind_of(name))
            writer.add_tensor(name, data, raw_dtype=number)
            weight[order] = torch.from_numpy(values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_block_format_means_what_the_package_says(kind):
    data, _, values = quantized(np.random.default_rng(0).standard_normal((7, 512), np.float32), kind)
    ours = BLOCKS[kind].read(torch.from_numpy(data)).values(BLOCKS[kind].coding)
    assert torch.allclose(ours, torch.from_numpy(values), atol=1e-6)
    form = MatrixFormat("float16", 32, 2048, coding=BLOCKS[kind].coding)
    assert packed_size(form) < 1.07 * 32 * 4 * data.shape[1]


@pytest.mark.parametrize("kind", BLOCKS)
@pytest.mark.parametrize("isa", runnable_isas())
def test_the_kernels_multiply_by_the_values_that_the_package_reads(kind, isa):
    data, _, values = quantized(np.random.default_rng(0).standard_normal((37, 512), np.float32), kind)
    ops, block, values = NativeBackend(isa, invariant=True), BLOCKS[kind], torch.from_numpy(values)
    for number in ("float32", "float16"):
        form = MatrixFormat(number, 37, 512, coding=block.coding)
        matrix = ops.matrix(form, lambda: block.read(torch.from_numpy(data)))
        # A row of the identity loses nothing in being rounded to 8 bits.
        ops.linear(out := torch.empty(512, 37), torch.eye(512), matrix)
        assert (out.T - values).abs().max() < (1e-3 if kind in ("Q4_1", "Q5_1") else 1e-6) * values.abs().max()
        ops.linear(out[:9], x := torch.randn(9, 512), matrix)
        for rows in (1, 4):  # few rows take another kernel
            ops.linear(few := torch.empty(rows, 37), x[:rows], matrix)
            assert torch.equal(few, out[:rows])


@pytest.mark.parametrize("columns", [range(256, 512), range(128, 512), range(48, 304)], ids=str)
def test_superblocks_can_be_cut_between_any_groups(columns):
    data, _, values = quantized(np.zeros((5, 512), np.float32), "Q2_K")
    rows, block, ops = WeightRows("w", (5, 512), columns=columns), BLOCKS["Q2_K"], NativeBackend()
    form = MatrixFormat("float32", 5, len(columns), coding=rows.coding_of_columns(block.coding))
    matrix = ops.matrix(form, lambda: rows.pick(block.read(torch.from_numpy(data)), block.coding))
    ops.linear(out := torch.empty(len(columns), 5), torch.eye(len(columns)), matrix)
    assert torch.allclose(out.T, torch.from_numpy(values[:, columns]), atol=2e-4)


def small(name):
    """The types that llama.cpp mixes in its smallest files."""
    kinds = {"attn_v": "IQ4_XS", "attn_output": "IQ4_NL", "ffn_down": "Q3_K", "token_embd": "Q3_K", "attn_k": "MXFP4"}
    return next((kind for part, kind in kinds.items() if part in name), "Q2_K")


def mixed(name):
    """Real files give some matrices more bits than those beside them."""
    return "Q6_K" if "attn_v" in name or "token_embd" in name else "Q5_K" if "ffn_up." in name else "Q4_K"


@pytest.mark.parametrize(
    ("family", "architecture", "kind_of", "config", "fields"),
    [
        *(
            ("llama", "llama", lambda name, kind=kind: kind, {}, {})
            for kind in ("F16", "Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K")
        ),
        ("qwen2", "qwen2", mixed, {"tie_word_embeddings": True}, {}),
        ("phi3", "phi3", mixed, {}, {}),
        ("gemma3_text", "gemma3", mixed, {"sliding_window": 20, "query_pre_attn_scalar": 64}, {"sliding_window": 20}),
        *(
            (
                "qwen3_moe",
                "qwen3moe",
                kind_of,
                {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True},
                {"expert_count": 3, "expert_used_count": 2, "expert_feed_forward_length": 256},
            )
            for kind_of in (mixed, small)
        ),
    ],
    ids=["F16", "Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "qwen2", "phi3", "gemma3", "qwen3_moe", "small"],
)
def test_a_file_matches_its_own_values(tmp_path, family, architecture, kind_of, config, fields):
    theirs = tiny_checkpoint(tmp_path, family, **SIZES | config)
    file = write(tmp_path / "model.gguf", theirs, architecture, kind_of, **fields)
    expected = their_logprobs(theirs, TOKENS)
    assert (our_logprobs(load(file, dtype="float32"), TOKENS) - expected).abs().max() < 1e-2
    assert (our_logprobs(load(file), TOKENS) - expected).abs().median() < 0.04


def test_a_files_template_for_tools_takes_over_when_there_are_tools(tmp_path):
    turns = "{% for message in messages %}{{ message.content }}{% endfor %}"
    templates = {"default": f"plain {turns}", "tool_use": "tools {{ tools | tojson }}" + turns, "rag": f"rag {turns}"}
    fields = {
        "tokenizer_model": "llama",
        "token_list": ["<unk>", "▁", *map(chr, range(33, 127))],
        "chat_template": [{"name": name, "template": source} for name, source in templates.items()],
    }
    file = write(tmp_path / "model.gguf", tiny_checkpoint(tmp_path, **SIZES), "llama", lambda name: "F16", **fields)
    checkpoint = Checkpoint.open(file)
    found = [template.source for template in find_templates(checkpoint, None, None)]
    assert found == [templates["default"], templates["tool_use"]]
    assert resolve_template_source(checkpoint, "rag") == templates["rag"]


def test_a_loaded_model_outlives_its_file(tmp_path):
    write(file := tmp_path / "tiny.gguf", tiny_checkpoint(tmp_path, **SIZES), "llama", lambda name: "Q8_0")
    with driving.load(file) as engine:
        expected = driving.ask(engine, [5, 6, 7]).token_ids
        file.write_bytes(b"")
        assert driving.ask(engine, [5, 6, 7]).token_ids == expected


def test_bad_files_are_refused_by_name_and_a_damaged_cache_is_rebuilt(tmp_path):
    model = tiny_checkpoint(tmp_path, **SIZES)
    file = write(tmp_path / "model.gguf", model, "llama", lambda name: "Q4_0")
    expected = our_logprobs(load(file), TOKENS)
    (Checkpoint.open(file).folder / "tensors.json").write_text("{}")
    assert torch.equal(our_logprobs(load(file), TOKENS), expected)
    with pytest.raises(ModelError, match="GGUF file cannot run through transformers"):
        LLM(file, fallback=True)
    content = file.read_bytes()
    for bad in (b"", b"text", content[:40], content[:900], content[:-1000], content[:8] + b"\xff" * 16 + content[24:]):
        file.write_bytes(bad)
        with pytest.raises(ModelError, match=r"model\.gguf is damaged"):
            load(file)
    with pytest.raises(ModelError, match="TQ2_0"):
        load(write(tmp_path / "other.gguf", model, "llama", lambda name: "TQ2_0"))
    with pytest.raises(ModelError, match="no file"):
        load(tmp_path / "absent.gguf")
