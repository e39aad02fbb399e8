"""Decodes the same GGUF files with Treadle and with llama.cpp's llama-bench, in turns.

python benchmarks/gguf_decode.py FOLDER --llama-bench PATH

FOLDER's GGUF files are timed. If it has none, it first gets a Llama of random weights for each of `--types`, with every
matrix in that type. llama.cpp must have been built for this processor: conda-forge's build uses no AVX.
"""

import argparse
import json
import statistics
import subprocess
import time
from pathlib import Path

import gguf
import numpy as np

from treadle_engine.backends.cpu import thread_count
from treadle_engine.models.model import Model
from treadle_engine.options import EngineOptions
from treadle_engine.scheduling.plan import PAGE_TOKENS, Chunk, StepPlan
from treadle_engine.weights.checkpoint import Checkpoint

WIDTH, INNER, KEYS, LAYERS, VOCABULARY = 2048, 8192, 512, 7, 16384  # 460M weights, in Llama 3.2 1B's layers
MATRICES = {
    "attn_q": (WIDTH, WIDTH),
    "attn_k": (KEYS, WIDTH),
    "attn_v": (KEYS, WIDTH),
    "attn_output": (WIDTH, WIDTH),
    "ffn_gate": (INNER, WIDTH),
    "ffn_up": (INNER, WIDTH),
    "ffn_down": (WIDTH, INNER),
}
SCALE_PLACES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}  # otherwise 0


def random_blocks(kind: str, rows: int, inputs: int) -> np.ndarray:
    """Random codes with small scales, as uint8 [rows, bytes]."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = np.random.default_rng(0).integers(256, size=(rows, inputs // weights, size), dtype=np.uint8)
    scale = np.array([120], np.uint8) if kind == "MXFP4" else np.array([1e-4], np.float16).view(np.uint8)
    for at in SCALE_PLACES.get(kind, (0,)):
        blocks[..., at : at + len(scale)] = scale
    return blocks.reshape(rows, -1)


def write_model(file: Path, kind: str) -> None:
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(LAYERS)
    writer.add_context_length(2048)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(WIDTH // 64)
    writer.add_head_count_kv(KEYS // 64)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("none")
    shapes = {f"blk.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in MATRICES.items()}
    shapes["token_embd"] = VOCABULARY, WIDTH
    blocks = {shape: random_blocks(kind, *shape) for shape in set(shapes.values())}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", blocks[shape], raw_dtype=gguf.GGMLQuantizationType[kind])
    for name in ("output", *(f"blk.{layer}.{block}" for layer in range(LAYERS) for block in ("attn", "ffn"))):
        writer.add_tensor(f"{name}_norm.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def our_speed(model: Model, tokens: int) -> float:
    """Tokens a second from an empty context, with logits and no sampling, which is what llama-bench times."""
    start = time.perf_counter()
    for position in range(tokens):
        model.forward(StepPlan([Chunk([position], position, range(position // PAGE_TOKENS + 1))]))
        model.head([0])
    return tokens / (time.perf_counter() - start)


def their_speed(program: str, file: Path, tokens: int) -> float:
    flags = ["-m", str(file), "-p", "0", "-n", str(tokens), "-r", "1", "-t", str(thread_count()), "-o", "json"]
    return json.loads(subprocess.run([program, *flags], capture_output=True, check=True).stdout)[0]["avg_ts"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--llama-bench", default="llama-bench")
    parser.add_argument("--types", default="Q2_K,Q3_K,IQ4_NL,IQ4_XS,MXFP4,Q4_0,Q4_K,Q6_K")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if not any(args.folder.glob("*.gguf")):
        args.folder.mkdir(parents=True, exist_ok=True)
        for kind in args.types.split(","):
            write_model(args.folder / f"{kind}.gguf", kind)
    print(f"Tokens a second on {thread_count()} threads, and the median ratio of {args.rounds} pairs")
    for file in sorted(args.folder.glob("*.gguf")):
        model = Model(Checkpoint.open(file), EngineOptions())
        model.allocate(args.tokens // PAGE_TOKENS + 1)
        our_speed(model, 1)
        pairs = [
            (our_speed(model, args.tokens), their_speed(args.llama_bench, file, args.tokens))
            for _ in range(args.rounds)
        ]
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        ratio = statistics.median(one / other for one, other in pairs)
        print(f"{file.stem:>12}  Treadle {ours:6.1f}  llama.cpp {theirs:6.1f}  {ratio:.2f}x", flush=True)


if __name__ == "__main__":
    main()
