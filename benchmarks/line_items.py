"""How many line items `treadle extract` gets right on receipts and invoices, as a Markdown table.

python benchmarks/line_items.py FOLDER [flags of treadle extract]

FOLDER is as for accuracy.py. The labels in line_items.jsonl are model-labelled, and have the same halves.
"""

import sys
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.accuracy import PARTS, extract_labelled, letters_and_digits, print_row

LABELS = Path(__file__).with_suffix(".jsonl")
MIN_SIMILARITY = 0.8
ITEM = {
    "description": {"type": "string", "description": "The name of the product or service"},
    "amount": {"type": "number", "description": "The total of this line"},
}
ITEMS = {"type": "array", "items": {"type": "object", "properties": ITEM, "required": list(ITEM)}}
SCHEMA = {"type": "object", "properties": {"items": ITEMS}, "required": ["items"]}


def is_same(item: Any, label: Any) -> bool:
    """The amount is exact. The description is near the label's, or holds it beside an article number or a remark."""
    given, expected = letters_and_digits(item["description"]), letters_and_digits(label["description"])
    is_named = expected in given or SequenceMatcher(None, given, expected).ratio() >= MIN_SIMILARITY
    return is_named and abs(item["amount"] - label["amount"]) < 0.005


def right_items(items: list[Any], labels: list[Any]) -> list[int]:
    """The indices of the items that match a label. Each label is used once."""
    unused, right = list(labels), []
    for index, item in enumerate(items):
        if match := next((label for label in unused if is_same(item, label)), None):
            unused.remove(match)
            right.append(index)
    return right


def cells(labels: list[Any], results: list[Any]) -> list[str]:
    by_stem = {Path(result["file"]).stem: result for result in results}
    labelled = given = right = whole = flagged = 0
    for label in labels:
        result = by_stem[Path(label["file"]).stem]
        items = result.get("data", {}).get("items", [])
        matched = right_items(items, label["items"])
        labelled, given, right = labelled + len(label["items"]), given + len(items), right + len(matched)
        is_whole = len(matched) == len(items) == len(label["items"])
        whole += is_whole
        flagged += not is_whole and bool(result.get("review", True))
    wrong = len(labels) - whole
    return [f"{right} of {labelled}", f"{right} of {given}", f"{whole} of {len(labels)}", f"{flagged} of {wrong}"]


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    folder, flags = Path(sys.argv[1]), sys.argv[2:]
    print_row(["Set", "Part", "Labelled items found", "Given items right", "Files wholly right", "Other files flagged"])
    print("|---" * 6 + "|")
    for name, labels, results in extract_labelled(folder, LABELS, SCHEMA, flags):
        for part, lines in PARTS.items():
            print_row([name, part, *cells(labels[lines], results)])


if __name__ == "__main__":
    main()
