"""Measures Treadle against its peers, and prints each ratio beside its target as a Markdown table.

python benchmarks/compare.py --documents FOLDER --earlier COMMAND --save results.jsonl
python benchmarks/compare.py --show results.jsonl

Rows:
  receipts      documents a minute, fields right and peak memory, against the same reader's text sent to llama.cpp
  receipt       one receipt with the model loaded, likewise
  int8          prefill and decode, against the best of ik_llama.cpp, OpenVINO and vLLM
  gguf          prefill and decode of Q8_0 and Q4_K_M files, against ik_llama.cpp on the same file
  perplexity    int4 against Q4_K_M, with the bytes of each
  picture       a new picture, against an earlier Treadle
  first-answer  from starting the server, against llama.cpp
  served        yardstick.py's workloads over HTTP, against llama.cpp; only if --rows names it

The scripts in peer/ install each peer and convert each model into $PEER_DIR when it is first needed. They print
nothing here, and take up to an hour and 40 GB in all; llama.cpp and ik_llama.cpp need CMake. A program that will not
run is named with the reason, and the others go on. A ratio above 1 is in Treadle's favour.
"""

import argparse
import os
from collections.abc import Callable, Collection
from pathlib import Path

import yardstick
from comparison import perplexity, programs, receipts, results, servers, speed

ROWS = {
    "receipts": receipts.folder,
    "receipt": receipts.single,
    "int8": speed.int8,
    "gguf": speed.gguf,
    "perplexity": perplexity.perplexity,
    "picture": servers.picture,
    "first-answer": servers.first_answer,
    "served": servers.served,
}
# For Treadle, the scripts in peer/, torch, OpenVINO, and the oneDNN and MKL inside the peers.
# The reader has no such cap, on either side.
AVX2_VARIABLES = {
    "TREADLE_ISA": "avx2",
    "PEER_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "OV_CPU_MAX_ISA": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def some_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return text.split(",")

    return parse


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--rows", type=some_of(ROWS), default=[row for row in ROWS if row != "served"], help="with commas between")
    add("--models", type=some_of(programs.MODELS), default="MoE,3B", help=f"of {', '.join(programs.MODELS)}")
    add("--isa", choices=["native", "avx2"], default="native", help="the most that Treadle and each peer may use")
    add("--save", type=Path, metavar="FILE", help="append each result to this file as soon as it is measured")
    add("--show", type=Path, metavar="FILE", help="print the table of a saved file, and measure nothing")
    add = parser.add_argument_group("receipts and receipt").add_argument
    add("--documents", type=Path, metavar="FOLDER", help="labelled receipts, laid out as for accuracy.py")
    add("--receipts", type=count, metavar="N", help="only the first N; default: all")
    add = parser.add_argument_group("int8, gguf and perplexity").add_argument
    add("--peers", type=some_of(speed.PEERS), default=list(speed.PEERS), help=f"for int8, of {', '.join(speed.PEERS)}")
    add("--seconds", type=float, default=15, help="a speed is measured up to five times, but not again after this long")
    add("--timeout", type=float, default=600, help="seconds after which one program's timing is given up")
    add("--windows", type=count, default=8, help="of 512 tokens, for perplexity")
    add = parser.add_argument_group("picture, first-answer and served").add_argument
    add("--earlier", metavar="COMMAND", help="runs the earlier Treadle, such as old/.venv/bin/treadle")
    add("--pairs", type=count, default=1, help="interleaved runs of both servers; use 7 for a margin under 10%%")
    add("--precisions", type=some_of(servers.PEER_PRECISIONS), default="int8,int4,16-bit", help="for served")
    add("--workloads", type=some_of(yardstick.WORKLOADS), default="decode,prefill,batch,extract", help="or long")
    add("--flags", default="", help="for `treadle serve` in served, such as --flags='--speculation off'")
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.show and not args.show.is_file():
        parser.error(f"there is no file {args.show}")
    if not args.show and {"receipts", "receipt"} & set(args.rows):
        if not args.documents:
            parser.error("the rows receipts and receipt need --documents; --rows picks others")
        try:
            receipts.Receipts(args.documents, args.receipts)
        except OSError as error:
            parser.error(f"cannot read {error.filename}: {error.strerror}")
    if args.save:
        try:
            args.save.touch()
        except OSError as error:
            parser.error(f"cannot write {args.save}: {error.strerror}")
    return args


def instruction_set() -> str:
    from treadle_engine.backends.cpu import choose_isa

    return choose_isa()


def main() -> None:
    args = parse_arguments()
    print(results.HEADER, flush=True)
    if args.show:
        print(*(result.line() for result in results.load(args.show)), sep="\n")
        return
    if args.isa == "avx2":
        os.environ.update(AVX2_VARIABLES)
    isa = programs.in_new_process(instruction_set)
    for row in args.rows:
        for result in ROWS[row](args):
            result.isa = isa
            if args.save:
                results.append(args.save, result)
            print(result.line(), flush=True)


if __name__ == "__main__":
    main()
