"""How long a short request takes beside one heavy request, against its time alone.

python benchmarks/bystander.py [--model NAME] [--repeats 5]
"""

import argparse
import json
import statistics
import time
from queue import SimpleQueue

from treadle_engine.generation.engine import Engine
from treadle_engine.options import EngineOptions
from treadle_engine.request import EngineRequest, SamplingParams
from treadle_types.grammar import GrammarText

LONG = {"max_tokens": 2000, "ignore_eos": True, "seed": 0}
HEAVY = {
    "n=128": ({"n": 128}, None),
    "an ambiguous Lark grammar": ({}, GrammarText("start: s\ns: s s | /[a-z ]/", "lark")),
    "an ambiguous EBNF grammar": ({}, GrammarText("root ::= s\ns ::= s s | [a-z ]", "ebnf")),
}
HEAD_START_SECONDS = 3


def submit(engine, text, sampling, grammar=None):
    outputs = SimpleQueue()
    request = EngineRequest(engine.tokenizer.encode(text), SamplingParams(**sampling), grammar=grammar)
    return engine.submit(request, outputs.put), outputs


def short_request_seconds(engine):
    began = time.perf_counter()
    _, outputs = submit(engine, "Once upon a time", {"max_tokens": 32, "ignore_eos": True, "seed": 0})
    while not (output := outputs.get()).finish_reason:
        if output.error:
            raise output.error
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    engine = Engine(args.model, EngineOptions(quantization="int8"))
    short_request_seconds(engine)
    for name, (sampling, grammar) in HEAVY.items():
        alone = statistics.median(short_request_seconds(engine) for _ in range(args.repeats))
        heavy, outputs = submit(engine, "the story begins", LONG | sampling, grammar)
        if error := outputs.get().error:
            raise error
        time.sleep(HEAD_START_SECONDS)
        beside = statistics.median(short_request_seconds(engine) for _ in range(args.repeats))
        heavy.cancel()
        figures = {"alone_s": alone, "beside_s": beside, "ratio": beside / alone}
        print(json.dumps({"beside": name} | {key: round(value, 2) for key, value in figures.items()}), flush=True)


if __name__ == "__main__":
    main()
