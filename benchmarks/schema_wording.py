"""How the way a schema is shown changes what a small model reads from receipts.

python benchmarks/schema_wording.py [--model M] [--receipts N] [--detail low]
"""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import receipts

from treadle import LLM, Image, TreadleError

QUESTION = "Read this receipt."
WHOLE = json.loads((Path(__file__).parents[1] / "examples" / "receipt.json").read_text())
# Here the names say little, and the model needs the descriptions.
DESCRIBED = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "description": "The name of the shop"},
        "when": {"type": "string", "description": "The date of the purchase"},
        "amount": {"type": "number", "description": "The total that was paid"},
    },
    "required": ["name", "when", "amount"],
    "additionalProperties": False,
}


def wordings(schema: dict[str, Any]) -> Iterator[tuple[str, str, bool]]:
    yield "not shown", QUESTION, False
    yield "as JSON Schema", f"{QUESTION}\n\nAnswer in JSON with this schema:\n{json.dumps(schema)}", False
    yield "as Treadle shows it", QUESTION, True


def main() -> None:
    parser = argparse.ArgumentParser(description="Fields read correctly under each way of showing a schema.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("--receipts", type=int, default=16)
    parser.add_argument("--detail", default="low", choices=["auto", "low", "high"])
    args = parser.parse_args()

    rng = random.Random(1000)
    values = [receipts.invent(rng) for _ in range(args.receipts)]
    pictures = [Image(receipts.draw(receipt, rng), detail=args.detail) for receipt in values]
    renamed = [{"name": receipt["shop"], "when": receipt["date"], "amount": receipt["total"]} for receipt in values]
    with LLM(args.model, quantization="int8") as llm:
        for title, schema, truths in (("whole receipt", WHOLE, values), ("described fields", DESCRIBED, renamed)):
            for wording, question, show in wordings(schema):
                inputs: list[list[Image | str]] = [[picture, question] for picture in pictures]
                replies = llm.map(inputs, schema=schema, show_schema=show, retries=0, max_tokens=160)
                read = [{} if isinstance(reply, TreadleError) else reply.parsed for reply in replies]
                pairs = list(zip(read, truths, strict=True))
                right = {key: sum(got.get(key) == truth[key] for got, truth in pairs) for key in truths[0]}
                print(f"{title}, {wording}: {sum(right.values())} of {len(right) * len(pairs)} {right}", flush=True)


if __name__ == "__main__":
    main()
