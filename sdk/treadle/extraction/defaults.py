"""`treadle.extract`, which needs no model of the caller's."""

from functools import cache
from typing import Any, TypeVar, Unpack, overload

from typing_extensions import TypeForm

from treadle.core.flow import finish
from treadle.core.job import Core
from treadle.core.loading import open_core
from treadle.default_models import default_quantization
from treadle.extraction.extractor import Extractor
from treadle.extraction.models import DefaultModels
from treadle.extraction.record import Extraction
from treadle.options import ExtractOptions, Input
from treadle_multimodal import MediaPolicy

T = TypeVar("T")


@overload
def extract(input: Input, *, schema: dict[str, Any], **options: Unpack[ExtractOptions]) -> Extraction[Any]: ...
@overload
def extract(input: Input, *, schema: TypeForm[T], **options: Unpack[ExtractOptions]) -> Extraction[T]: ...
def extract(input: Input, *, schema: Any, **options: Any) -> Extraction[Any]:
    """As `LLM.extract`, with the default models. Each is loaded when an input first needs it, and stays loaded."""
    extractor = Extractor(schema=schema, **options)
    return finish(extractor.extract(_default_models(), extractor.request(input)))


@cache
def _default_models() -> DefaultModels:
    def load(name: str) -> Core:
        return open_core(name, quantization=default_quantization())

    return DefaultModels(load, MediaPolicy())
