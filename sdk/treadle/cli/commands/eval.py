"""`treadle eval`: the accuracy of extracted records against labels."""

import json
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from treadle.cli.console import SOME_FAILED, notice, printable
from treadle.cli.output.results import ExtractOutput
from treadle.extraction.conversion import check_locale
from treadle.extraction.labels.files import read_every_label
from treadle.extraction.scoring.matching import pair_labels
from treadle.extraction.scoring.report import Score, score
from treadle.flags.errors import UsageError

MAX_SHOWN = 80  # characters of a value in an example


def run(args: Namespace) -> int:
    locale = args.locale and check_locale(args.locale)
    results, labels = ExtractOutput(args.results), read_every_label(args.labels)
    if not labels:
        raise UsageError(f"{args.labels} has no labels")
    pairs = pair_labels(labels, [(results.locate(record), record) for record in results.records])
    missing = [str(label.file) for label, record in pairs if record is None]
    has_parts = any(label.pages for label in labels) or any(record.get("pages") for record in results.records)
    hint = "; with --each, a label needs its record's pages and attachment" if has_parts else ""
    if len(missing) == len(pairs):
        raise UsageError(f"{args.results} has none of the files in {args.labels}, such as {missing[0]}{hint}")
    overall, fields = score(pairs, locale)
    if not overall.total:
        raise UsageError(f"{args.labels} has no values")
    unlabelled = len(results.records) - (len(pairs) - len(missing))
    if missing:
        notice(f"labels with no record count as wrong: {len(missing)}, such as {missing[0]}{hint}")
    if unlabelled > 0:
        notice(f"records with no label are not scored: {unlabelled}")
    if unknown := [name for name, counts in fields.items() if not (counts.right or counts.given)]:
        notice(f"no record has a value for {', '.join(unknown)}; if the schema has no such field, mend the labels")
    if shown := sum(results.was_example(record) for _, record in pairs if record):
        notice(f"labelled records that were also among the job's --examples, so the accuracy is too high: {shown}")
    if args.json:
        files = {"labelled": len(pairs), "missing": missing, "unlabelled": unlabelled}
        by_field = {name: _as_json(field_score) for name, field_score in fields.items()}
        print(json.dumps(_as_json(overall) | files | {"fields": by_field}))
    else:
        print(printable(_as_text(overall, fields)))
    if args.min_accuracy is not None and overall.accuracy < args.min_accuracy:
        notice(f"{overall.right} of {overall.total} values are right, which is below {args.min_accuracy * 100:g}%")
        return SOME_FAILED
    return 0


def _as_json(score: Score) -> dict[str, Any]:
    return {"accuracy": score.accuracy, **asdict(score)}


def _as_text(overall: Score, fields: dict[str, Score]) -> str:
    rows = [("field", "right", "accuracy", "errors flagged")]
    for name, field_score in [*fields.items(), ("all", overall)]:
        right, total = field_score.right, field_score.total
        caught = f"{field_score.caught}/{total - right}" if right < total else "-"
        rows.append((name or "(record)", f"{right}/{total}", f"{field_score.accuracy:.1%}", caught))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    wrong = overall.total - overall.right
    lines += [
        "",
        f"Flags caught {overall.caught} of {wrong} errors, and marked {overall.flagged - overall.caught} right values.",
    ]
    for name, field_score in fields.items():
        if field_score.examples:
            lines += ["", name or "(record)", *map(_example_line, field_score.examples)]
    return "\n".join(lines)


def _example_line(example: dict[str, Any]) -> str:
    value, label = (json.dumps(example[key], ensure_ascii=False)[:MAX_SHOWN] for key in ("value", "label"))
    return f"  {example['file']}: {value}, not {label}{' (flagged)' if example['flagged'] else ''}"
