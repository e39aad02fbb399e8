"""How many fields `treadle extract` gets right on labelled receipts and invoices, as a Markdown table.

python benchmarks/accuracy.py FOLDER [--sets SET...] [--results DIR] [--examples] [-- flags of treadle extract]

FOLDER has receipts/, receipts.labels.jsonl and receipt.schema.json, and the same for invoices. Lines 1, 3, 5, ... of a
labels file are the tuning half, and the others are held out. With --examples, each half is run with the other's labels
as its examples.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import unicodedata
from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

SETS = {"receipts": "receipt.schema.json", "invoices": "invoice.schema.json"}
PARTS = {"tuning": slice(0, None, 2), "held out": slice(1, None, 2), "all": slice(None)}
HEADER = ["Set", "Part", "Fields", "Right", "Wrong and not flagged", "Flagged", "Right values with a source"]
NAMES_AND_ADDRESSES = {"company", "address", "seller"}  # their labels hold typing errors, so a near match counts
MIN_SIMILARITY = 0.9


class ScoredField(NamedTuple):
    is_right: bool
    is_flagged: bool
    has_value: bool
    has_source: bool


def letters_and_digits(value: Any) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", str(value)).casefold()))


def matches(field: str, value: Any, label: Any) -> bool:
    if isinstance(label, dict):
        return any(matches(field, value, option) for option in label["any_of"])
    if value is None or label is None:
        return value is label
    if isinstance(label, int | float):
        return isinstance(value, int | float) and abs(value - label) < 0.005
    if field == "date":
        return bool(value == label)
    given, expected = letters_and_digits(value), letters_and_digits(label)
    if field in NAMES_AND_ADDRESSES:
        return SequenceMatcher(None, given, expected, autojunk=False).ratio() >= MIN_SIMILARITY
    return given == expected


def score(labels: list[Any], results: list[Any]) -> list[ScoredField]:
    """Each labelled field. A file with no record has every field wrong, and flagged."""
    by_stem = {Path(result["file"]).stem: result for result in results}
    scored = []
    for label in labels:
        result = by_stem.get(Path(label["file"]).stem, {})
        for field, expected in label["data"].items():
            value = result.get("data", {}).get(field)
            scored.append(
                ScoredField(
                    is_right="data" in result and matches(field, value, expected),
                    is_flagged="data" not in result or f"/{field}" in result.get("review", {}),
                    has_value=value is not None,
                    has_source=bool(result.get("sources", {}).get(f"/{field}")),
                )
            )
    return scored


def cells(fields: list[ScoredField]) -> list[str]:
    """The count of fields, and the shares in HEADER. A value that is rightly absent needs no source."""
    tests = (
        [field.is_right for field in fields],
        [not field.is_right and not field.is_flagged for field in fields],
        [field.is_flagged for field in fields],
        [field.has_source for field in fields if field.is_right and field.has_value],
    )
    return [str(len(fields)), *(f"{sum(passed) / len(passed):.1%}" if passed else "-" for passed in tests)]


def extract(files: list[Path], schema: Path, flags: list[str]) -> tuple[list[Any], str]:
    """The command's lines, and its seconds for each file, with the loading of its models."""
    command = [sys.executable, "-m", "treadle", "extract", *map(str, files), "--schema", str(schema), *flags]
    start = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE)
    seconds, results = time.perf_counter() - start, json_lines(done.stdout)
    if done.returncode not in (0, 1) or not results:  # 1 means that some files failed, and those are scored
        sys.exit(f"treadle extract ended with status {done.returncode}, and printed {len(results)} lines")
    return results, f"{seconds / len(results):.1f}"


def extract_labelled(
    folder: Path, labels_file: Path, schema: Any, flags: list[str]
) -> Iterator[tuple[str, list[Any], list[Any]]]:
    """Each set's name, labels and results, for a file of labels that names files of both sets."""
    with tempfile.TemporaryDirectory() as scratch:
        (schema_file := Path(scratch, "schema.json")).write_text(json.dumps(schema))
        for name in SETS:
            labels = [label for label in json_lines(labels_file.read_bytes()) if label["file"].startswith(name)]
            yield name, labels, extract([folder / label["file"] for label in labels], schema_file, flags)[0]


def extract_with_examples(folder: Path, labels: list[Any], schema: Path, flags: list[str]) -> tuple[list[Any], str]:
    """As `extract`, for each half with the other's labels as examples."""
    located = [label | {"file": str(folder.resolve() / label["file"])} for label in labels]
    results, seconds = [], 0.0
    for scored, examples in ((located[::2], located[1::2]), (located[1::2], located[::2])):
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            print(*map(json.dumps, examples), sep="\n", file=file, flush=True)
            lines, each = extract([label["file"] for label in scored], schema, [*flags, "--examples", file.name])
        results, seconds = results + lines, seconds + float(each) * len(lines)
    return results, f"{seconds / len(results):.1f}"


def json_lines(data: bytes) -> list[Any]:
    return [json.loads(line) for line in data.splitlines() if line.strip()]


def print_row(row: list[str]) -> None:
    print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--results", type=Path, metavar="DIR", help="score its receipts.jsonl and invoices.jsonl")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--examples", action="store_true", help="show each half the other's labels")
    args, flags = parser.parse_args(words[:split]), words[split + 1 :]
    if args.results and (flags or args.examples):
        parser.error("--results runs nothing, so it takes no flags of treadle extract")
    try:
        labels = {name: json_lines((args.folder / f"{name}.labels.jsonl").read_bytes()) for name in args.sets}
        saved = {name: json_lines((args.results / f"{name}.jsonl").read_bytes()) for name in labels if args.results}
    except OSError as error:
        parser.error(f"cannot read {error.filename}: {error.strerror}")

    print_row([*HEADER, "Seconds a file"])
    print("|---" * (len(HEADER) + 1) + "|")
    for name in args.sets:
        schema = SETS[name]
        if saved:
            results, seconds = saved[name], "-"
        elif args.examples:
            results, seconds = extract_with_examples(args.folder / name, labels[name], args.folder / schema, flags)
        else:
            results, seconds = extract([args.folder / name], args.folder / schema, flags)
        for part, lines in PARTS.items():
            print_row([name, part, *cells(score(labels[name][lines], results)), seconds if part == "all" else "-"])


if __name__ == "__main__":
    main()
