"""Finds the mmproj file that belongs to a GGUF model, beside it or in its repository."""

import logging
import re
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from treadle_engine.weights import hub
from treadle_engine.weights.gguf.mmproj.header import Projector, family_of, read_header, read_projector
from treadle_engine.weights.gguf.names import GgufModel, models_among
from treadle_engine.weights.gguf.reader import padded_file
from treadle_types.errors import ModelError

log = logging.getLogger("treadle")

PREFERRED = ("F16", "BF16", "Q8_0", "F32")  # a tower is small, and loses more by quantization than a decoder does
UNNAMED = ("", "MODEL")  # the titles of mmproj-F16.gguf and mmproj-model-f16.gguf
HEADER_BYTES = 1 << 20


def choose_mmproj(model: str, files: Collection[str], in_repository: bool) -> str | None:
    """The best of `files` for the file `model`. A repository is about one model, and a folder may hold anything."""
    candidates = {
        file: models_among([re.sub("mmproj", "_", name, flags=re.IGNORECASE)])
        for file in sorted(files)
        if re.fullmatch(r"(?!\.).*mmproj.*\.gguf", name := PurePosixPath(file).name, re.IGNORECASE)
    }
    found, title = {file: named[0] for file, named in candidates.items() if named}, GgufModel(model, "").title
    matching = [file for file, mmproj in found.items() if mmproj.title == title]
    if not matching and (in_repository or len({other.title for other in models_among(files)}) == 1):
        matching = [
            file for file, mmproj in found.items() if in_repository or mmproj.title in title or mmproj.title in UNNAMED
        ]
    if len({found[file].title for file in matching}) == 1:
        return min(matching, key=lambda file: (*PREFERRED, found[file].tag).index(found[file].tag))
    if unsure := matching or [file for file, mmproj in found.items() if mmproj.title in UNNAMED]:
        _text_only(model, f"{unsure[0]} may be another model's; if it is this one's, name it mmproj-{Path(model).name}")
    return None


def find_projector(model: Path, text_config: Mapping[str, Any], in_repository: bool) -> Projector | None:
    """The tower beside a model. One that cannot be used is named in a warning, as the model can still read text."""
    folders = [model.parent]
    if (named := models_among([f"{model.parent.name}.gguf"])) and named[0].tag:  # a subfolder for one quantization
        folders.append(model.absolute().parent.parent)
    for folder in folders:
        files = {model.name, *(path.name for path in folder.glob("*.gguf"))}
        if file := choose_mmproj(model.name, files, in_repository):
            try:
                return read_projector((folder / file).absolute(), text_config)
            except ModelError as error:
                _text_only(model.name, f"{file} cannot be used: {error}")
                break
    return None


def fetch_mmproj(repository: str, commit: str, model: str, files: Mapping[str, hub.ListedFile]) -> None:
    """Downloads the mmproj file of the file `model`, unless its header shows that it could not be used."""
    folders = (PurePosixPath(), PurePosixPath(model).parent)
    file = choose_mmproj(model, [file for file in files if PurePosixPath(file).parent in folders], in_repository=True)
    if file is None:
        return
    if not files[file].is_cached:
        if problem := _problem_in_header(repository, commit, file, files[file].size):
            _text_only(PurePosixPath(model).name, f"{file} cannot be used: {problem}")
            return
        hub.check_disk(f"{repository}/{file}", [files[file]])
    hub.download_intact(repository, commit, file)


def _problem_in_header(repository: str, commit: str, file: str, size: int) -> ModelError | None:
    try:
        start = hub.read_start(repository, commit, file, HEADER_BYTES)
    except ModelError:  # a mirror may give only whole files
        return None
    with padded_file(start, size) as copy:
        try:
            family_of(read_header(copy))
        except ModelError as error:
            return error
    return None


@cache  # a model is opened several times as it loads
def _text_only(model: str, cause: str) -> None:
    log.warning("%s will read only text: %s", model, cause)
