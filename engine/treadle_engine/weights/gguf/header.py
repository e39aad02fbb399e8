"""Turns a GGUF header into a folder of the usual small files, once: reading a header takes seconds."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from treadle_engine.weights.fingerprints import fingerprint
from treadle_engine.weights.gguf.architectures import model_config
from treadle_engine.weights.gguf.architectures.pooling import pooling_files
from treadle_engine.weights.gguf.layout import tensor_table
from treadle_engine.weights.gguf.names import part_paths
from treadle_engine.weights.gguf.reader import UNREADABLE, read_gguf
from treadle_engine.weights.gguf.transforms import TensorMapping
from treadle_engine.weights.gguf.vocabulary import placeholder_token, tokenizer_files
from treadle_types.errors import ModelError
from treadle_types.system.paths import cache_folder

FORMAT_VERSION = 7  # raise it with any change to what the folder holds
TABLE = "tensors.json"


def unpack_header(file: Path) -> Path:
    """The cache folder with this file's config, tokenizer and tensor table, written if it is missing."""
    first, *others = map(fingerprint, part_paths(file))
    key = first[:32] + (hashlib.sha256("".join(others).encode()).hexdigest()[:32] if others else "")
    folder = cache_folder() / f"gguf-v{FORMAT_VERSION}" / key
    if (folder / _checksum(folder)).exists():
        return folder
    files = _describe(file)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (partial := Path(scratch, "header")).mkdir()
            for name, content in files.items():
                (partial / name).parent.mkdir(exist_ok=True)
                (partial / name).write_text(json.dumps(content))
            (partial / _checksum(partial)).touch()
            if not (folder / _checksum(folder)).exists():  # or another process was quicker
                shutil.rmtree(folder, ignore_errors=True)
                partial.replace(folder)
        return folder
    except OSError as error:
        raise ModelError(f"cannot write to {folder.parent} ({error.strerror}); set TREADLE_CACHE") from error


def _checksum(folder: Path) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(folder.rglob("*.json")))).hexdigest()


def _describe(file: Path) -> dict[str, Any]:
    try:
        fields, tensors, factors = _read_parts(file)
        config = model_config(fields, tensors, factors) | {"placeholder_token": placeholder_token(fields)}
        files = {"config.json": config, TABLE: tensor_table(config, tensors)}
        return files | pooling_files(fields, config) | tokenizer_files(fields)
    except UNREADABLE as error:
        raise _damaged(file, error) from error


def _read_parts(first: Path) -> tuple[dict[str, Any], dict[str, TensorMapping], dict[str, list[float]]]:
    """The first part's fields, all tensors, and rope's factors. Offsets count as if the parts were one file."""
    files, parts, start = part_paths(first), [], 0
    tensors: dict[str, TensorMapping] = {}
    for number, file in enumerate(files):
        try:
            parts.append(part := read_gguf(file))
        except UNREADABLE as error:
            raise _damaged(file, error) from error
        if part.is_big_endian:
            raise ModelError(f"{file.name} is big-endian, which is not supported")
        if (place := (part.fields.get("split.no", 0), part.fields.get("split.count") or 1)) != (number, len(files)):
            raise ModelError(
                f"{file.name} is part {place[0] + 1} of {place[1]}, and its name says otherwise; "
                "parts must keep names that end as -00001-of-00002.gguf does"
            )
        tensors |= {name: tensor._replace(offset=start + tensor.offset) for name, tensor in part.tensors.items()}
        start += file.stat().st_size
    return parts[0].fields, tensors, {name: values for part in parts for name, values in part.factors.items()}


def _damaged(file: Path, error: Exception) -> ModelError:
    return ModelError(f"{file.name} is damaged, cut short or not a GGUF model: {' '.join(repr(error).split())[:160]}")
