"""Hashes of the files that decide a model's answers, to tell whether they have changed since it was loaded."""

import os
from contextlib import suppress
from pathlib import Path

from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.fingerprints import fingerprint
from treadle_engine.weights.gguf.locating import local_file
from treadle_engine.weights.gguf.names import part_paths
from treadle_types.errors import ModelError

# Not every file: a model's folder may also hold logs, results and training checkpoints.
CONFIG_PATTERNS = (
    *("config*.json", "*_config.json", "modules.json", "[0-9]_*/*"),  # the last two are sentence-transformers'
    *("tokenizer*", "*.model", "tekken.json", "vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("*.tiktoken", "chat_template.*", "additional_chat_templates/*.jinja"),
)


class ModelFiles:
    """Make it before a checkpoint is read, and call `record_weights` once the weights have been."""

    def __init__(self, checkpoint: Checkpoint, trust_remote_code: bool) -> None:
        self._checkpoint = checkpoint
        self._patterns = (*CONFIG_PATTERNS, "*.py") if trust_remote_code else CONFIG_PATTERNS
        self.configs = self._hash_configs()  # by path in the checkpoint's folder
        self.weights: list[str] = []

    def record_weights(self) -> None:
        self.weights = self._checkpoint.fingerprints()

    def check_unchanged(self) -> None:
        """Raise `ModelError` if loading the checkpoint again would give another model."""
        checkpoint, configs = self._checkpoint, self._hash_configs()
        names = self.configs if checkpoint.on_hub else self.configs | configs  # a snapshot gains files as it is used
        changed = [name for name in sorted(names) if configs.get(name) != self.configs.get(name)]
        if changed or self.weights != checkpoint.fingerprints():
            changed_files = ", ".join(changed) or "the weights"
            raise ModelError(f"{changed_files} of {checkpoint.name} changed since it was loaded; load it anew")

    def _hash_configs(self) -> dict[str, str]:
        folder = self._checkpoint.folder
        files = sorted(file for pattern in self._patterns for file in folder.glob(pattern))
        return {file.relative_to(folder).as_posix(): _hash(file) for file in files if file.is_file()}


def local_model_hashes(name: object) -> list[str] | None:
    """Hashes of the weights and config files at a path, without loading them. None if `name` is no local path."""
    if not isinstance(name, str) or not name:
        return None
    with suppress(ModelError, OSError, RuntimeError, ValueError):  # the load reports what is wrong with the name
        if gguf := local_file(name):
            return [_hash(part) for part in part_paths(gguf)]
    if not os.path.exists(os.path.expanduser(name)):  # noqa: PTH110, PTH111
        return None  # pathlib would raise for a name that is too long, or that has an unknown ~user
    path = Path(name).expanduser()
    patterns = ("*.safetensors", *CONFIG_PATTERNS)
    files = [path] if path.is_file() else sorted({file for pattern in patterns for file in path.glob(pattern)})
    return [_hash(file) for file in files if file.is_file()]


def _hash(file: Path) -> str:
    try:
        return fingerprint(file)
    except OSError:  # if the model needs the file, its loader says so
        return "unreadable"
