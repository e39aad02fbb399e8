"""`treadle.extract`, which needs no model of the caller's."""

from functools import cache, partial
from typing import Any, TypeVar, Unpack, overload

from typing_extensions import TypeForm

from treadle.concurrency.deadlines import check_timeout, with_timeout
from treadle.concurrency.flow import Flow, finish
from treadle.concurrency.progress import with_progress
from treadle.cores.default_models import default_quantization
from treadle.cores.loading import open_core
from treadle.extraction.extractor import Extractor
from treadle.extraction.models import DefaultModels
from treadle.extraction.record import Extraction
from treadle.types.job import Core
from treadle.types.options import ExtractCallOptions, Input
from treadle.types.snapshots import with_snapshots
from treadle_multimodal import MediaPolicy

T = TypeVar("T")


@overload
def extract(input: Input, *, schema: dict[str, Any], **options: Unpack[ExtractCallOptions]) -> Extraction[Any]: ...
@overload
def extract(input: Input, *, schema: TypeForm[T], **options: Unpack[ExtractCallOptions]) -> Extraction[T]: ...
def extract(input: Input, *, schema: Any, timeout: float | None = None, **options: Any) -> Extraction[Any]:
    """As `LLM.extract`, with the default models. Each is loaded when an input first needs it, and stays loaded."""
    extractor, seconds = Extractor(schema=schema, **options), check_timeout(timeout)
    flow: Flow[Any, Extraction[Any]] = with_snapshots(
        extractor.request(input), MediaPolicy(), partial(extractor.extract, _default_models())
    )
    return finish(with_progress(with_timeout(flow, seconds), "extract"))


@cache
def _default_models() -> DefaultModels:
    def load(name: str) -> Core:
        return open_core(name, quantization=default_quantization())

    return DefaultModels(load, MediaPolicy())
