"""Refuses an output whose name promises a format that the command does not write."""

from collections.abc import Collection
from pathlib import Path

from treadle.flags.errors import UsageError

# Endings that name a format. Any other, such as .out or .txt, promises nothing.
FORMATS = {
    *(".csv", ".tsv", ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"),
    *(".parquet", ".arrow", ".feather", ".avro", ".orc", ".h5", ".pkl", ".pickle", ".db", ".sqlite", ".sqlite3"),
    *(".duckdb", ".sql", ".xml", ".toml", ".html", ".htm", ".pdf", ".doc", ".docx", ".odt", ".rtf"),
    *(".srt", ".vtt", ".ass", ".ssa", ".ttml", ".yaml", ".yml", ".gz", ".bz2", ".xz", ".zst", ".zip", ".tar"),
}


def check_suffix(output: Path | None, written: Collection[str]) -> None:
    """Refuse a name that ends in another format's suffix. `written` are those that the command supports."""
    if output and not output.is_dir() and (suffix := output.suffix.lower()) in FORMATS and suffix not in written:
        raise UsageError(f"cannot write {output}: {suffix} is not supported; end its name in {' or '.join(written)}")


def check_json_suffix(output: Path, is_several: bool, is_csv: bool = False) -> None:
    """Refuse a JSON name for CSV, and .json for several JSON lines. A single line is a JSON document too."""
    suffix = output.suffix.lower()
    if is_csv and suffix in (".json", ".jsonl", ".ndjson"):
        raise UsageError(f"cannot write {output}: --rows writes CSV; end its name in .csv")
    if suffix == ".json" and is_several:
        raise UsageError(f"cannot write {output}: several results are written as JSON lines; end its name in .jsonl")
