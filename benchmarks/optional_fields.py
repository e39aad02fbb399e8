"""How often `treadle extract` is right about fields that many documents lack, as a Markdown table.

python benchmarks/optional_fields.py FOLDER [flags of treadle extract]

FOLDER is as for accuracy.py. The labels in optional_fields.jsonl are model-labelled, for every second file of its sets.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.accuracy import HEADER, PARTS, cells, extract_labelled, print_row, score

LABELS = Path(__file__).with_suffix(".jsonl")
DATE, AMOUNT = {"type": ["string", "null"], "format": "date"}, {"type": ["number", "null"]}
FIELDS = {
    "number": {"type": ["string", "null"], "description": "The invoice or receipt number"},
    "order_number": {"type": ["string", "null"], "description": "The buyer's purchase order"},
    "customer_number": {"type": ["string", "null"]},
    "vat_number": {"type": ["string", "null"], "description": "The seller's VAT or GST number"},
    **dict.fromkeys(["due_date", "delivery_date"], DATE),
    **dict.fromkeys(["discount", "shipping", "tax"], AMOUNT),
    "total": {"type": "number"},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    folder, flags = Path(sys.argv[1]), sys.argv[2:]
    print_row(HEADER)
    print("|---" * len(HEADER) + "|")
    for name, labels, results in extract_labelled(folder, LABELS, SCHEMA, flags):
        for part, lines in PARTS.items():
            print_row([name, part, *cells(score(labels[lines], results))])


if __name__ == "__main__":
    main()
