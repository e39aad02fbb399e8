"""Downloads all that a model or an adapter needs, so that it later loads with no network."""

import os
import re
from contextlib import suppress

from treadle_engine.downloads.preflight import open_checked
from treadle_engine.weights import hub
from treadle_engine.weights.checkpoint import WEIGHTS, Checkpoint
from treadle_engine.weights.gguf.locating import local_file
from treadle_types.errors import ModelError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MODULE_WEIGHTS = re.compile(rf"\d+_\w+/{re.escape(WEIGHTS)}")  # of sentence-transformers' later modules


def pull_model(name: str, revision: str | None = None, trust_remote_code: bool = False) -> None:
    """Memory is not checked, as the model may be for another machine."""
    if os.path.exists(os.path.expanduser(name)) or local_file(name):  # noqa: PTH110, PTH111 (Path's may raise)
        raise ModelError(f"{name} is on this machine already; only a name on the Hugging Face hub can be pulled")
    hub.expire(name, revision)
    files: dict[str, hub.ListedFile] = {}
    with suppress(hub.ListUnavailable):
        files = hub.list_files(name, revision)
    if ADAPTER_CONFIG in files and "config.json" not in files:
        Checkpoint.open(name, revision, ADAPTER_CONFIG).file(ADAPTER_WEIGHTS)
        return
    keywords = {"revision": revision, "trust_remote_code": trust_remote_code}
    checkpoint = open_checked(name, keywords, on_this_machine=False)
    checkpoint.download_weights()
    for file in files if checkpoint.on_hub else ():
        if _MODULE_WEIGHTS.fullmatch(file) or (trust_remote_code and file.endswith(".py")):
            checkpoint.file(file)
