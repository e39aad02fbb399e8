"""What the names of GGUF files tell: which hold a model, in which quantization, and in how many parts."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from treadle_types.errors import ModelError

# For a name with no tag. llama.cpp's default comes first, then more precise ones, and less precise ones last.
PREFERRED = (
    *("Q4_K_M", "Q4_K", "Q4_K_S", "Q5_K_M", "Q5_K", "Q5_K_S", "Q6_K", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0"),
    *("MXFP4", "IQ4_NL", "IQ4_XS", None, "BF16", "F16", "F32"),  # None is the place of all others
)
_PART = re.compile(r"-(\d{5})-of-(?!0{5})(\d{5})\.gguf$")
_TAG = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|BF16|FP?16|FP?32|[A-Z]{2}FP4)(?![A-Z0-9])")
_MIX = re.compile(r"(Q\d_K|IQ\d)(?:_[MSL]|_XL)")  # several block types, named after the main one
_COMPANION = re.compile(r"mmproj|^(?:\.|mtp-|eagle3-|dflash-)", re.IGNORECASE)  # a tower, a hidden file or a draft head


class GgufModel(NamedTuple):
    """One of the models in a repository or folder."""

    file: str  # its first part, relative to that
    tag: str  # its quantization as the name gives it, such as Q4_K_M, or ""

    @property
    def parts(self) -> list[str]:
        return part_names(self.file)

    @property
    def is_supported(self) -> bool:
        """False if the name shows a block type that cannot be read. Only the header tells for certain."""
        from treadle_engine.weights.gguf.blocks import BLOCKS  # loads torch

        kind = self.tag.removeprefix("UD-")
        kind = mix[1] if (mix := _MIX.fullmatch(kind)) else kind
        return kind in BLOCKS or bool(re.fullmatch(r"|Q[4-8]|B?F\d\d", kind))

    @property
    def title(self) -> str:
        """The letters and digits that the quantizations of one model have in common."""
        name = PurePosixPath(_PART.sub(".gguf", self.file)).stem.upper()
        return re.sub(r"[\W_]", "", _TAG.sub("", name))


def part_names(file: str) -> list[str]:
    """The names of all parts, as llama-gguf-split numbers them, given that of any."""
    if not (match := _PART.search(file)):
        return [file]
    return [f"{file[: match.start()]}-{part:05}-of-{match[2]}.gguf" for part in range(1, int(match[2]) + 1)]


def part_paths(file: Path) -> list[Path]:
    return [file.with_name(name) for name in part_names(file.name)]


def models_among(files: Iterable[str]) -> list[GgufModel]:
    """The models that these files make up, the best default first."""
    models = []
    for file in {_PART.sub(r"-00001-of-\2.gguf", file) for file in files if file.endswith(".gguf")}:
        name, tag = PurePosixPath(file).name, _spelled(["", *_TAG.findall(file.upper())][-1])
        if not _COMPANION.search(name) and (tag or "imatrix" not in name.lower()):
            models.append(GgufModel(file, tag))
    return sorted(models, key=_preference)


def _preference(model: GgufModel) -> tuple[int, int, str]:
    """Types of 3 and then 2 bits come after the floats, since they change a model's answers."""
    missing_bits = 4 - int(low_bits[1]) if (low_bits := re.search(r"Q([1-3])", model.tag)) else 0
    return missing_bits, PREFERRED.index(model.tag if model.tag in PREFERRED else None), model.file


def matching(models: Sequence[GgufModel], tag: str) -> list[GgufModel]:
    """The models that a tag or a file's name stands for."""
    wanted = _spelled(tag.upper())
    return (
        [model for model in models if tag in model.parts]
        or [model for model in models if model.tag == wanted]
        or [model for model in models if model.tag == f"UD-{wanted}"]
    )


def choose(models: Sequence[GgufModel], tag: str | None, owner: str) -> GgufModel:
    """The one model that `tag` names, or the default. `owner` is the repository or folder."""
    if not models:
        raise ModelError(f"{owner} has no GGUF model, and a tag such as :{tag} chooses among those")
    found = [model for model in models if model.is_supported] if tag is None else matching(models, tag)
    if not found:
        problem = "no GGUF model of a supported type" if tag is None else f"no {tag!r:.80}"
        raise ModelError(f"{owner} has {problem}; it has {labels(models, models)}")
    found = [model for model in found if model.tag == found[0].tag]
    if len({model.title for model in found}) > 1:
        raise ambiguous(found, models, owner)
    return min(found, key=lambda model: len(model.parts))  # some repositories have it both whole and in parts


def ambiguous(found: Sequence[GgufModel], models: Sequence[GgufModel], owner: str) -> ModelError:
    return ModelError(f"{owner} has several models; name one as {owner}:CHOICE, from {labels(found, models)}")


def label(model: GgufModel, models: Sequence[GgufModel]) -> str:
    """What to write after the colon for `model`: its tag, or its file's name where the tag would not do."""
    tag_is_enough = model.tag and len({other.title for other in matching(models, model.tag)}) == 1
    return model.tag if tag_is_enough else model.file


def labels(shown: Sequence[GgufModel], models: Sequence[GgufModel]) -> str:
    names = (label(model, models) + ("" if model.is_supported else " (not supported)") for model in shown)
    return ", ".join(dict.fromkeys(names))


def _spelled(tag: str) -> str:
    return re.sub("^FP", "F", tag)
