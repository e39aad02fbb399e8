"""Turns a GGUF header into a folder of the usual small files, once: reading a header takes seconds."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from treadle_engine.weights.fingerprints import fingerprint
from treadle_engine.weights.gguf.layout import TensorMapping, model_config, tensor_table
from treadle_engine.weights.gguf.vocabulary import tokenizer_files
from treadle_types.errors import ModelError
from treadle_types.system.paths import cache_folder

FORMAT_VERSION = 4  # raise it with any change to what the folder holds
TABLE = "tensors.json"


def unpack_header(file: Path) -> Path:
    """The cache folder with this file's config, tokenizer and tensor table, written if it is missing."""
    folder = cache_folder() / f"gguf-v{FORMAT_VERSION}" / fingerprint(file)[:32]
    if (folder / _checksum(folder)).exists():
        return folder
    files = _describe(file)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (partial := Path(scratch, "header")).mkdir()
            for name, content in files.items():
                (partial / name).write_text(json.dumps(content))
            (partial / _checksum(partial)).touch()
            if not (folder / _checksum(folder)).exists():  # or another process was quicker
                shutil.rmtree(folder, ignore_errors=True)
                partial.replace(folder)
        return folder
    except OSError as error:
        raise ModelError(f"cannot write to {folder.parent} ({error.strerror}); set TREADLE_CACHE") from error


def _checksum(folder: Path) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(folder.glob("*.json")))).hexdigest()


def _describe(file: Path) -> dict[str, Any]:
    import gguf

    try:
        reader = gguf.GGUFReader(file)
        fields = {name: field.contents() for name, field in reader.fields.items()}
        if fields.get("split.count", 1) > 1 or reader.byte_order != "I":
            raise ModelError(f"{file.name} is big-endian, or one of several parts; merge parts with llama-gguf-split")
        tensors = {
            one.name: TensorMapping(one.tensor_type.name, [int(size) for size in one.shape[::-1]], int(one.data_offset))
            for one in reader.tensors
        }
        factors = {one.name: one.data.tolist() for one in reader.tensors if one.name.startswith("rope_")}
        config = model_config(fields, tensors, factors)
        return {"config.json": config, TABLE: tensor_table(config, tensors), **tokenizer_files(fields)}
    except (ValueError, TypeError, LookupError, ArithmeticError, OSError, MemoryError) as error:
        cause = " ".join(repr(error).split())[:160]
        raise ModelError(f"{file.name} is damaged, cut short or not a GGUF model: {cause}") from error
