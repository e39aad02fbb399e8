"""Runs the yardstick on Treadle and on llama.cpp, one after the other, and prints the ratios beside their targets.

python benchmarks/compare.py

peer/llama_cpp.sh builds llama.cpp for this CPU, with CMake, and converts each model.
peer/limits.c measures the machine.
A ratio above 1 is in Treadle's favour.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import quality
import yardstick

from treadle_engine.models.model import Model
from treadle_engine.options import EngineOptions
from treadle_engine.weights.checkpoint import Checkpoint

MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "MoE": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "3B": "HuggingFaceTB/SmolLM3-3B",
    "vision": "HuggingFaceTB/SmolVLM-256M-Instruct",
}
PEER_FOLDER = Path(__file__).with_name("peer")
PEER_PRECISIONS = {"int8": "Q8_0", "int4": "Q4_0", "16-bit": "f16"}
TARGETS = {
    "decode_tok_per_sec": {"int8": 1.25, "int4": 1.25, "16-bit": 1},
    "prefill_tok_per_sec": {"int8": 2, "int4": 1.5, "16-bit": 1},
    "batch_tok_per_sec": {"int8": 2, "int4": 1.5, "16-bit": 1},
    "extract_records_per_sec": {"int8": 3, "int4": 2, "16-bit": 1},
    "extract_fields_right": {"int8": 1, "int4": 1},
    "long_prompt_tokens": {},
    "long_prefill_tok_per_sec": {"int8": 1, "int4": 1, "16-bit": 1},
    "long_decode_tok_per_sec": {"int8": 1, "int4": 1, "16-bit": 1},
    "image_new_s": {"int8": 2},
    "image_again_s": {},
    "image_prompt_tokens": {},
    "memory_mb": {"int8": 1, "int4": 1},
    "first_answer_s": {},
}
TREADLE = [sys.executable, "-m", "treadle"]


def long(client: yardstick.Client, rng: random.Random) -> dict[str, float]:
    """One prompt of about 8,000 tokens, then 64 sampled tokens."""
    frame, sample = (client.chat(yardstick.prose(rng, words), max_tokens=1).prompt_tokens for words in (0, 300))
    words = (8000 - frame) * 300 // (sample - frame)
    reply = client.chat(yardstick.prose(rng, words), max_tokens=64, **yardstick.SAMPLED)
    return {
        "long_prompt_tokens": reply.prompt_tokens,
        "long_prefill_tok_per_sec": reply.prompt_tokens / reply.first_token_s,
        "long_decode_tok_per_sec": (reply.completion_tokens - 1) / (reply.total_s - reply.first_token_s),
    }


def machine_limits(source: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["cc", "-O2", "-march=native", "-fopenmp", source, "-o", f"{folder}/limits"], check=True)
        return json.loads(subprocess.check_output(f"{folder}/limits"))


def import_torch_seconds() -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(model: str, precision: str, args: argparse.Namespace) -> dict:
    name, flags = MODELS[model], [] if precision == "16-bit" else ["--quantization", precision]
    peer = subprocess.check_output(["bash", args.peer, name, PEER_PRECISIONS[precision]], text=True).split()
    # Loading it here also leaves the packed weights cached, as the peer's converted ones are.
    options = EngineOptions(quantization=None if precision == "16-bit" else precision)
    weights = Model(Checkpoint.open(name), options).weights._asdict()
    workloads = ["image"] if model == "vision" else args.workloads.split(",")
    if "long" in workloads:
        peer += ["-np", "4"]  # its 32,768 tokens of cache are divided evenly among its slots
    ours = [*TREADLE, "serve", name, *flags, *args.flags.split(), "--port", "{port}"]
    pairs = [
        [yardstick.measure(command, name, workloads, args.seed + turn) for command in (ours, peer)]
        for turn in range(args.pairs)
    ]
    machine = {**machine_limits(PEER_FOLDER / "limits.c"), "import_torch_s": import_torch_seconds()}
    return {"model": model, "precision": precision, "pairs": pairs, "weights": weights, "machine": machine}


def ratio(result: dict, figure: str) -> float:
    sign = -1 if figure.endswith(("_s", "_mb")) else 1
    return statistics.median((ours[figure] / max(peer[figure], 1e-9)) ** sign for ours, peer in result["pairs"])


def report(result: dict) -> None:
    model, precision, weights, machine = (result[key] for key in ("model", "precision", "weights", "machine"))
    for figure in filter(result["pairs"][0][0].__contains__, TARGETS):
        ours, peer = (statistics.median(pair[side][figure] for pair in result["pairs"]) for side in (0, 1))
        target, note = TARGETS[figure].get(precision), ""
        met = target is not None and ratio(result, figure) >= target
        if figure == "decode_tok_per_sec":
            share = ours * weights["bytes_per_token"] / 1e9 / machine["read_gb_per_sec"]
            note, met = f"{share:.0%} of the read limit", met or (share >= 0.85 and precision != "16-bit")
        elif figure == "prefill_tok_per_sec" and precision != "16-bit":
            share = ours * 2 * weights["count_per_prompt_token"] / 1e9 / machine["int8_gop_per_sec"]
            note = f"{share:.0%} of the int8 limit"
            met = met and (share >= 0.55 or (model, precision) != ("3B", "int8"))
        elif figure == "first_answer_s":
            note = f"{ours / machine['import_torch_s']:.1f}x import torch"
        verdict = "" if target is None else f"{target:g}x {'met' if met else 'MISSED'}"
        cells = (model, precision, figure, f"{ours:g}", f"{peer:g}", f"{ratio(result, figure):.2f}", verdict, note)
        print("|", " | ".join(cells), "|", flush=True)


def report_perplexity(model: str, args: argparse.Namespace) -> None:
    for precision, found in quality.measure(MODELS[model], args.windows, args.peer).items():
        ours, peer, bits = found["rise"], found["peer_rise"], found["bits"]
        met = ours <= 0.01 if precision == "int8" else ours <= peer and bits <= 4.75
        verdict = f"{'+1%' if precision == 'int8' else 'no worse'} {'met' if met else 'MISSED'}"
        cells = (model, precision, "perplexity_rise", f"{ours:+.1%}", f"{peer:+.1%}", "", verdict, f"{bits:.2f} bits")
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    yardstick.WORKLOADS["long"] = long
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer", default=str(PEER_FOLDER / "llama_cpp.sh"), help="a script that does as this one")
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--precisions", default=",".join(PEER_PRECISIONS))
    parser.add_argument("--workloads", default="decode,prefill,batch,extract", help="or long, for 8,000 tokens")
    parser.add_argument("--pairs", type=int, default=1, help="interleaved runs of both; use 7 for a margin under 10%%")
    parser.add_argument("--flags", default="", help="for `treadle serve`, such as --flags='--speculation off'")
    parser.add_argument("--windows", type=int, default=8, help="of 512 tokens, for perplexity; 0 leaves it out")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, help="append each result to this file as a JSON line")
    args = parser.parse_args()
    print("| Model | Precision | Figure | Treadle | llama.cpp | Ratio | Target | |\n" + "|---" * 8 + "|")
    for model in args.models.split(","):
        for precision in args.precisions.split(","):
            if model == "vision" and precision != "int8":
                continue
            report(result := compare(model, precision, args))
            if args.save:
                with args.save.open("a") as file:
                    print(json.dumps(result), file=file)
        if args.windows and model != "vision":
            report_perplexity(model, args)


if __name__ == "__main__":
    main()
