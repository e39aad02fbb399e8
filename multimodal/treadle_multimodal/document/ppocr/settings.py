"""A PP-OCR network's `inference.yml`: how to prepare its input and read its output."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
import pydantic
import yaml
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from treadle_types.errors import ModelError

NETWORK_FILE, SETTINGS_FILE = "inference.onnx", "inference.yml"

# Steps that prepare training labels, or that describe what the reader does anyway. `DetResizeForTest` gives one size
# for every picture; the detector takes any size, and is given the one that suits the print.
IGNORED_STEPS = {"DetLabelEncode", "MultiLabelEncode", "CTCLabelEncode", "KeepKeys", "ToCHWImage", "DetResizeForTest"}


def _divided(value: Any) -> Any:
    """The makers write a scale as `1./255.`."""
    numerator, slash, denominator = str(value).partition("/")
    return float(numerator) / float(denominator) if slash and float(denominator) else value


Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Probability = Annotated[float, Field(ge=0, le=1)]


class Decoding(pydantic.BaseModel):
    """The order of colours that the network expects."""

    img_mode: Literal["BGR", "RGB"] = "BGR"


class Normalization(pydantic.BaseModel):
    """How pixel values are scaled for the network."""

    scale: Annotated[Positive, BeforeValidator(_divided)] = 1 / 255
    mean: tuple[pydantic.FiniteFloat, pydantic.FiniteFloat, pydantic.FiniteFloat] = (0.485, 0.456, 0.406)
    std: tuple[Positive, Positive, Positive] = (0.229, 0.224, 0.225)


class LineShape(pydantic.BaseModel):
    """The channels, height and width of the recognizer's input."""

    image_shape: tuple[Annotated[int, Field(ge=3, le=3)], Annotated[int, Field(ge=16, le=256)], int] = (3, 48, 320)


class ModelSettings(pydantic.BaseModel):
    """The fields of `PostProcess`, and the steps of `PreProcess` by name."""

    decoding: Decoding = Field(Decoding(), alias="DecodeImage")
    normalization: Normalization = Field(Normalization(), alias="NormalizeImage")

    def tensor(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """RGB `[height, width, 3]` as the network's input, `[1, 3, height, width]`."""
        channels = pixels.transpose(2, 0, 1)[:: -1 if self.decoding.img_mode == "BGR" else 1]
        mean, std = np.array([self.normalization.mean, self.normalization.std], np.float32)[..., None, None]
        tensor = np.ascontiguousarray(channels, np.float32)
        tensor *= self.normalization.scale / std
        tensor -= mean / std
        return tensor[None]


class DetectorSettings(ModelSettings):
    name: Literal["DBPostProcess"]
    thresh: Probability = 0.3  # above which a pixel is text
    box_thresh: Probability = 0.6  # the mean that a region needs
    unclip_ratio: Annotated[Positive, Field(le=10)] = 1.5  # how far a region is widened to hold its whole line
    max_candidates: pydantic.PositiveInt = 1000


class RecognizerSettings(ModelSettings):
    name: Literal["CTCLabelDecode"]
    character_dict: list[str] = Field(min_length=1)
    line: LineShape = Field(LineShape(), alias="RecResizeImg")
    normalization: Normalization = Field(Normalization(mean=(0.5,) * 3, std=(0.5,) * 3), alias="NormalizeImage")


S = TypeVar("S", bound=ModelSettings)


def read_settings(folder: Path, kind: type[S]) -> S:
    """Raises `ModelError` if the file is damaged, or is for another kind of network."""
    path = folder / SETTINGS_FILE
    try:
        # The base loader leaves scalars as text: the characters include `1`, `~` and `=`.
        document = yaml.load(path.read_text(encoding="utf-8"), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        steps = {name: given for step in document["PreProcess"]["transform_ops"] for name, given in step.items()}
        given = {name: fields for name, fields in steps.items() if isinstance(fields, dict)}
        settings = kind.model_validate(document["PostProcess"] | given)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ModelError(f"cannot use {path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from error
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ModelError(f"cannot read {path}: {' '.join(str(error).split())[:200]}") from error
    except (LookupError, TypeError, AttributeError) as error:
        raise ModelError(f"cannot use {path}: it needs PreProcess.transform_ops and PostProcess") from error
    if unknown := steps.keys() - IGNORED_STEPS - {field.alias for field in kind.model_fields.values()}:
        raise ModelError(f"cannot use {path}: the step {min(unknown)} is not supported")
    return settings
