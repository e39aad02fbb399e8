"""How to load a model: the keywords of `LLM` that concern the engine."""

from dataclasses import dataclass, fields

from treadle_types.errors import RequestError
from treadle_types.load_options import LOAD_OPTIONS


class DefaultCount(int):
    """A count that the user did not give, which an accelerator replaces with its own."""


@dataclass(frozen=True, slots=True)
class EngineOptions:
    """The engine's settings, with their defaults. `treadle_types.load_options` describes and checks each."""

    quantization: str | None = None
    device: str = "auto"
    backend: str = "auto"
    dtype: str = "auto"
    kv_dtype: str = "auto"
    kv_cache_size: str | int = "auto"
    max_context: int | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    fallback: bool = False
    step_tokens: int = DefaultCount(512)
    max_sequences: int = DefaultCount(128)
    max_waiting: int = 4096
    encoder_cache_size: str | int = "256MiB"
    speculation: str = "auto"
    draft_model: str | None = None
    deterministic: bool = False
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    expert_parallel: bool = False
    placement: str = "local"

    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) is not field.default:
                LOAD_OPTIONS[field.name].check(value)
        if self.draft_model is not None and self.speculation != "auto":
            raise RequestError(f"draft_model cannot be combined with speculation={self.speculation!r}")
        if self.fallback and self.tensor_parallel * self.pipeline_parallel > 1:
            raise RequestError("fallback cannot be combined with tensor_parallel or pipeline_parallel")
        if self.expert_parallel and self.tensor_parallel == 1:
            raise RequestError("expert_parallel needs tensor_parallel of at least 2, the processes that share experts")
        if self.placement == "ray" and self.tensor_parallel * self.pipeline_parallel == 1:
            raise RequestError("placement='ray' needs tensor_parallel or pipeline_parallel of at least 2")
