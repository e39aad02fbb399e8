"""`treadle.extract` and `treadle.extract_each`, which need no model of the caller's."""

from functools import cache, partial
from typing import Any, TypeVar, Unpack, overload

from typing_extensions import TypeForm

from treadle.concurrency.deadlines import check_timeout, with_timeout
from treadle.concurrency.flow import Flow, finish
from treadle.concurrency.progress import with_progress
from treadle.cores.default_models import default_quantization
from treadle.cores.loading import open_core
from treadle.extraction.extractor import Extractor, whole_file_extractor
from treadle.extraction.models import DefaultModels
from treadle.extraction.record import Extraction, Extractions
from treadle.types.job import Core
from treadle.types.options import Each, ExtractCallOptions, Input
from treadle.types.snapshots import with_snapshots
from treadle_multimodal import MediaPolicy

T = TypeVar("T")


@overload
def extract(input: Input, *, schema: dict[str, Any], **options: Unpack[ExtractCallOptions]) -> Extraction[Any]: ...
@overload
def extract(input: Input, *, schema: TypeForm[T], **options: Unpack[ExtractCallOptions]) -> Extraction[T]: ...
def extract(input: Input, *, schema: Any, timeout: float | None = None, **options: Any) -> Extraction[Any]:
    """Extract a record from a document or a recording, with the default models.

    Each model is loaded when an input first needs it, and stays loaded.

    Args:
        input: As for `LLM.chat`: a `Path` or a `Media` is a file, and a `str` is the document's own text.
        schema: A type that pydantic knows, or a JSON Schema. The model sees each field's name and description.
        timeout: The most seconds for the whole call. By default there is no limit.
        **options: `prompt` (what the model should know beside the descriptions), `locale` (such as "de-DE"), `examples`
            (pairs of an input and its answer, or a labels file), and, as for `LLM.chat`, `max_tokens`, `thinking` (off
            by default), `temperature`, `seed`, `adapter`, `priority`, `chat_template_kwargs` and `mm_processor_kwargs`.

    Returns:
        The record, with each value's `sources`, and in `review` the reasons for a person to check it.

    Raises:
        RequestError: An option or message is malformed or not supported.
        SchemaError: The schema or grammar is unusable.
        MediaError: A file cannot be read, or the model cannot take it.
        ModelError: A default model or the reader cannot be loaded.
        ContextLengthError: The prompt does not fit in the model's context.
        OutputError: The model's answer was cut off, or could not be made valid under the schema.
        RequestTimeoutError: The call took longer than `timeout`.
    """
    extractor, seconds = whole_file_extractor({"schema": schema, **options}), check_timeout(timeout)
    flow: Flow[Any, Extraction[Any]] = with_snapshots(
        extractor.request(input), MediaPolicy(), partial(extractor.extract, _default_models())
    )
    return finish(with_progress(with_timeout(flow, seconds), "extract"))


@overload
def extract_each(
    input: Input, *, schema: dict[str, Any], each: Each = "document", **options: Unpack[ExtractCallOptions]
) -> list[Extraction[Any]]: ...
@overload
def extract_each(
    input: Input, *, schema: TypeForm[T], each: Each = "document", **options: Unpack[ExtractCallOptions]
) -> list[Extraction[T]]: ...
def extract_each(
    input: Input, *, schema: Any, each: Each = "document", timeout: float | None = None, **options: Any
) -> list[Extraction[Any]]:
    """Extract a record for each document or page of a file, with the default models.

    Args:
        input: As for `extract`. Text that is given beside a file is shown with each of its documents or pages.
        schema: As for `extract`.
        each: "document" finds where one document ends and the next begins; "page" takes each page, sheet or slide
            alone; "file" gives one record.
        timeout: The most seconds for the whole call. By default there is no limit.
        **options: Those of `extract`.

    Returns:
        The records in order, each with its `pages` and `attachment`. One that failed has an `error` and no `data`.

    Raises:
        TreadleError: As for `extract`, if the input cannot be read or all of its records fail.
    """
    extractor, seconds = Extractor(schema=schema, each=each, **options), check_timeout(timeout)
    flow: Flow[Any, Extractions] = with_snapshots(
        extractor.request(input), MediaPolicy(), partial(extractor.extract_each, _default_models())
    )
    return finish(with_progress(with_timeout(flow, seconds), "extract_each")).records


@cache
def _default_models() -> DefaultModels:
    def load(name: str) -> Core:
        return open_core(name, quantization=default_quantization())

    return DefaultModels(load, MediaPolicy())
