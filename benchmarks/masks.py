"""What the grammar's own calls cost a token, with no model: the first time at a place, and after that.

python benchmarks/masks.py [--model NAME]
"""

from __future__ import annotations

import argparse
import json
import random
import time

import numpy as np
from yardstick import CITIES, ITEMS, NAMES, ORDER, WORDS

from treadle_engine.grammar.compiler import GrammarCompiler
from treadle_engine.grammar.constraint import Constraint
from treadle_engine.tokenizer import Tokenizer
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.grammar import Free, Json, Marker, Node, Series

STREAMS = 16


def workloads(rng: random.Random) -> dict[str, tuple[Node, list[str]]]:
    def prose() -> str:
        return " ".join(rng.choices(WORDS, k=60))

    def order() -> str:
        values = [rng.choice(NAMES), rng.choice(CITIES), rng.choice(ITEMS), rng.randint(2, 40), rng.random() < 0.5]
        return json.dumps(dict(zip(ORDER["required"], values, strict=True)))

    record, streams = Json(json.dumps(ORDER)), range(4 * STREAMS)
    thinking = Series((Free(("</think>",)), Marker("</think>"), record))
    return {
        "order record": (record, [order() for _ in streams]),
        "string": (Json('{"type": "string"}'), [json.dumps(prose()) for _ in streams]),
        "string, maxLength 30": (Json('{"maxLength": 30}'), [json.dumps(prose()[:30]) for _ in streams]),
        "string, maxLength 2000": (Json('{"maxLength": 2000}'), [json.dumps(prose()) for _ in streams]),
        "reasoning, then a record": (thinking, [f"{prose()}</think>{order()}" for _ in streams]),
    }


def microseconds(constraints: list[Constraint], texts: list[list[int]], size: int) -> float:
    mask, start = np.empty(-(-size // 32), np.int32), time.perf_counter()
    for constraint, tokens in zip(constraints, texts, strict=True):
        for token in tokens:
            if not constraint.is_finished() and not constraint.forced_tokens():
                constraint.fill_mask(mask)
            if not constraint.accept(token):
                raise SystemExit("a valid token was refused")
    return (time.perf_counter() - start) * 1e6 / sum(map(len, texts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use")
    checkpoint = Checkpoint.open(parser.parse_args().model)
    tokenizer, size = Tokenizer.load(checkpoint), checkpoint.config["vocab_size"]
    assert tokenizer is not None
    compiler = GrammarCompiler(tokenizer, size, np.atleast_1d(checkpoint.config["eos_token_id"]).tolist())
    print(f"microseconds a token, for each {STREAMS} new texts in turn under one grammar")
    for name, (node, texts) in workloads(random.Random(0)).items():
        costs = []
        for first in range(0, len(texts), STREAMS):
            batch = [tokenizer.encode(text) for text in texts[first : first + STREAMS]]
            costs.append(microseconds([compiler.compile(node).result() for _ in batch], batch, size))
        print(f"{name:26}", *(f"{cost:7.1f}" for cost in costs))
    compiler.close()


if __name__ == "__main__":
    main()
