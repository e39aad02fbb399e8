"""How exactly real JSON Schemas are enforced, and how soon an unseen one gives its first mask.

python benchmarks/schemas.py cases.jsonl

A line of the corpus has `id`, `schema` and `tests`, each test with `valid` and `data` (MaskBench's form).
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from treadle.structured.grammar import Grammar
from treadle_engine import GrammarLimits, schema_validator, spell_checked
from treadle_engine.grammar.compiler import GrammarCompiler
from treadle_engine.tokenizer import Tokenizer
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import SchemaError
from treadle_types.grammar import Json

VERDICTS = ("exact", "caught by validation", "blocks a valid instance", "refused", "not caught", "silently wrong")


def verdict(case: dict[str, Any]) -> str:
    """The worst thing that happens to any of a schema's instances."""
    try:
        grammar = Grammar.from_schema(case["schema"])
        complain = schema_validator(json.dumps(spell_checked(case["schema"])), GrammarLimits())
    except SchemaError:
        return "refused"
    found = ["exact"]
    for test in case["tests"]:
        accepted = grammar.accepts(json.dumps(test["data"], ensure_ascii=False))
        if test["valid"] and (not accepted or complain(test["data"])):
            found.append("blocks a valid instance")
        elif accepted and not test["valid"]:
            caught = "caught by validation" if complain(test["data"]) else "not caught"
            found.append(caught if grammar.unenforced else "silently wrong")
    return max(found, key=VERDICTS.index)


def first_masks_ms(cases: list[dict[str, Any]], model: str) -> list[float]:
    checkpoint = Checkpoint.open(model)
    tokenizer, size = Tokenizer.load(checkpoint), checkpoint.config["vocab_size"]
    assert tokenizer is not None
    start = time.perf_counter()
    compiler = GrammarCompiler(tokenizer, size, np.atleast_1d(checkpoint.config["eos_token_id"]).tolist())
    compiler.compile(Json("{}")).result()
    print(f"vocabulary of {size:,}, once: {time.perf_counter() - start:.2f} s")
    mask, times = np.empty(-(-size // 32), np.int32), []
    for case in cases:
        start = time.perf_counter()
        constraint = compiler.compile(Json(json.dumps(case["schema"])))
        if constraint.exception() is None:
            constraint.result().fill_mask(mask)
        times.append((time.perf_counter() - start) * 1000)
    compiler.close()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B", help="whose tokenizer to use")
    parser.add_argument("--list", action="store_true", help="name each schema that is not exact")
    args = parser.parse_args()
    with args.corpus.open(encoding="utf-8") as lines:
        cases = [json.loads(line) for line in lines]
    times = first_masks_ms(cases, args.model)  # first, while no schema has been seen
    cuts = statistics.quantiles(times, n=100)
    print(f"first mask, ms: median {cuts[49]:.1f}, 90% {cuts[89]:.1f}, 99% {cuts[98]:.0f}, most {max(times):.0f}")
    verdicts = [verdict(case) for case in cases]
    for name, count in sorted(Counter(verdicts).items(), key=lambda pair: VERDICTS.index(pair[0])):
        print(f"{name}: {count} of {len(cases)} ({count / len(cases):.1%})")
    for case, found in zip(cases, verdicts, strict=True):
        if args.list and found != "exact":
            print(f"  {case['id']}: {found}")


if __name__ == "__main__":
    main()
