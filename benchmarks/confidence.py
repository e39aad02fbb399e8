"""Does low confidence go with wrong fields? Reads generated receipts, from clean to barely legible, and reports.

python benchmarks/confidence.py --receipts 60 --results confidence.jsonl

With --results, a run goes on from the receipts that the file already holds.
"""

import argparse
import json
import random
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import mean, quantiles
from typing import Any, NamedTuple

from receipts import degrade, draw, invent

from treadle import LLM, Image, TreadleError

SCHEMA = json.loads((Path(__file__).parents[1] / "examples/receipt.json").read_text())
BANDS = (0, 0.3, 0.5, 0.7, 0.9, 1.0)
SEVERITIES = (0, 0.2, 0.4, 0.6, 0.8, 1.0)


class Field(NamedTuple):
    kind: str
    severity: float
    confidence: float
    wrong: bool


def read(seeds: range, model: str, detail: Any) -> Iterator[dict[str, Any]]:
    cases, inputs = [], []
    for seed in seeds:
        rng = random.Random(f"confidence {seed}")
        truth, severity = invent(rng), SEVERITIES[seed % len(SEVERITIES)]
        cases.append({"truth": truth, "severity": severity})
        inputs.append([Image(degrade(draw(truth, rng), severity, rng), detail=detail), "Read this receipt."])
    with LLM(model, quantization="int8") as llm:
        replies = llm.map(inputs, schema=SCHEMA, max_tokens=256, concurrency=8, progress=True)
        for case, reply in zip(cases, replies, strict=True):
            failed = isinstance(reply, TreadleError)
            yield case | ({"error": str(reply)} if failed else {"data": reply.parsed, "confidence": reply.confidence})


def judge(result: dict[str, Any]) -> Iterator[Field]:
    """Each field that the model wrote. Letter case is ignored, and an item that it left out has no field."""
    truth, data = result["truth"], result["data"]

    def field(pointer: str, value: Any, right: list[Any]) -> Field:
        same = any(value.lower() == r.lower() if isinstance(value, str) else value == r for r in right)
        return Field(pointer.rpartition("/")[2], result["severity"], result["confidence"][pointer], not same)

    for name in ("shop", "date", "total"):
        yield field(f"/{name}", data[name], [truth[name]])
    for index, item in enumerate(data["items"]):
        # An item is matched by its name, so that one missed line does not condemn all that follow; else by its place.
        named = [true for true in truth["items"] if true["name"].lower() == item["name"].lower()]
        for name in ("name", "price"):
            right = [true[name] for true in named or truth["items"][index : index + 1]]
            yield field(f"/items/{index}/{name}", item[name], right)


def auroc(fields: list[Field]) -> float:
    """The chance that a wrong field has lower confidence than a right one."""
    wrong, right = ([f.confidence for f in fields if f.wrong == which] for which in (True, False))
    pairs = len(wrong) * len(right)
    return sum((w < r) + (w == r) / 2 for w in wrong for r in right) / pairs if pairs else float("nan")


def report(results: list[dict[str, Any]]) -> None:
    receipts = [list(judge(result)) for result in results if "data" in result]
    fields = [field for receipt in receipts for field in receipt]
    print(f"{len(results)} receipts, {len(results) - len(receipts)} with no valid answer")
    print(f"{len(fields)} fields, {sum(f.wrong for f in fields)} wrong")
    rng = random.Random(0)  # fields of one receipt fail together, so whole receipts are resampled
    resampled = [auroc([f for r in rng.choices(receipts, k=len(receipts)) for f in r]) for _ in range(200)]
    low, *_, high = quantiles(resampled, n=40)
    print(f"AUROC {auroc(fields):.2f} (95% interval {low:.2f} to {high:.2f})")

    def band(field: Field) -> str:
        return next(f"{a} to {b}" for a, b in pairwise(BANDS) if field.confidence < b or b == BANDS[-1])

    for title, group_of in (("Confidence", band), ("Field", lambda f: f.kind), ("Severity", lambda f: f.severity)):
        print(f"\n| {title} | Fields | Wrong | AUROC |\n|---|---|---|---|")
        for name in sorted({group_of(f) for f in fields}):
            group = [f for f in fields if group_of(f) == name]
            print(f"| {name} | {len(group)} | {mean(f.wrong for f in group):.0%} | {auroc(group):.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--receipts", type=int, default=60)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("--detail", choices=("auto", "low", "high"), default="low")
    parser.add_argument("--results", type=Path, help="a JSON line for each receipt; use one file for one model")
    args = parser.parse_args()
    stored = args.results.read_text().splitlines() if args.results and args.results.exists() else []
    results = [json.loads(line) for line in stored[: args.receipts]]
    if seeds := range(len(results), args.receipts):
        for result in read(seeds, args.model, args.detail):
            results.append(result)
            if args.results:
                with args.results.open("a") as file:
                    print(json.dumps(result), file=file)
    report(results)


if __name__ == "__main__":
    main()
