"""How to load a model: the keywords of `LLM` that concern the engine."""

import re
from dataclasses import dataclass
from os import PathLike

from treadle_types.errors import ModelError, RequestError

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)

SPECULATIONS = ("auto", "lookup", "head", "off")


class Default(int):
    """A count that the user did not give, which an accelerator replaces with its own."""


@dataclass(frozen=True, slots=True)
class EngineOptions:
    """The engine's settings. Sizes and counts are checked here, and the rest as the checkpoint loads."""

    quantization: str | None = None
    device: str = "auto"
    backend: str = "auto"
    dtype: str = "auto"
    kv_dtype: str = "auto"
    kv_cache_size: str | int = "auto"
    max_context: int | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    fallback: bool = False  # transformers' own module runs the model, even one that has a family of ours
    step_tokens: int = Default(512)  # the most tokens in one forward pass
    max_sequences: int = Default(128)  # the most sequences in one forward pass
    max_waiting: int = 4096  # the most requests in flight beyond `max_sequences`
    encoder_cache_size: str | int = "256MiB"
    speculation: str = "auto"
    draft_model: str | None = None
    deterministic: bool = False  # results are bit-identical whatever shares the batch
    tensor_parallel: int = 1  # processes that split each layer
    pipeline_parallel: int = 1  # stages that split the layers, each of `tensor_parallel` processes
    expert_parallel: bool = False  # those processes hold whole experts, and not a slice of each
    placement: str = "local"  # where those processes run: on this machine, or wherever "ray" puts them

    def __post_init__(self) -> None:
        if self.kv_cache_size != "auto":
            parse_size("kv_cache_size", self.kv_cache_size)
        parse_size("encoder_cache_size", self.encoder_cache_size)
        for name in ("step_tokens", "max_sequences", "max_waiting", "tensor_parallel", "pipeline_parallel"):
            value, minimum = getattr(self, name), 0 if name == "max_waiting" else 1
            if type(value) not in (int, Default) or value < minimum:
                raise RequestError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
        if self.speculation not in SPECULATIONS:
            raise RequestError(f"speculation must be one of {', '.join(SPECULATIONS)}, not {self.speculation!r:.60}")
        if not isinstance(self.draft_model, str | PathLike | None):
            raise RequestError(f"draft_model must be a hub name or a folder, not {self.draft_model!r:.60}")
        if self.draft_model is not None and self.speculation != "auto":
            raise RequestError(f"draft_model cannot be combined with speculation={self.speculation!r}")
        for name in ("fallback", "deterministic", "expert_parallel"):
            if not isinstance(value := getattr(self, name), bool):
                raise RequestError(f"{name} must be true or false, not {value!r:.60}")
        if self.fallback and self.tensor_parallel * self.pipeline_parallel > 1:
            raise RequestError("fallback cannot be combined with tensor_parallel or pipeline_parallel")
        if self.expert_parallel and self.tensor_parallel == 1:
            raise RequestError("expert_parallel needs tensor_parallel of at least 2, the processes that share experts")
        if self.placement not in ("local", "ray"):
            raise RequestError(f"placement must be 'local' or 'ray', not {self.placement!r:.60}")
        if self.placement == "ray" and self.tensor_parallel * self.pipeline_parallel == 1:
            raise RequestError("placement='ray' needs tensor_parallel or pipeline_parallel of at least 2")

    def refuse_chat_options(self, model: str, kind: str) -> None:
        """Raise `ModelError` if an option that applies only to chat models was given."""
        given = {
            "draft_model": self.draft_model is not None,
            "speculation": self.speculation not in ("auto", "off"),
            "encoder_cache_size": self.encoder_cache_size != EngineOptions().encoder_cache_size,
        }
        for name in filter(given.get, given):
            raise ModelError(f"{name} does not apply to {model}, which is a {kind} model")


def parse_size(name: str, size: str | int) -> int:
    """Bytes, from a count of them or from text such as "2GiB" (powers of 1,024) or "500 MB" (powers of 1,000)."""
    if type(size) is int and size >= 0:
        return size
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        return int(float(number) * (1024 if binary else 1000) ** power)
    raise RequestError(f"{name} must be a size such as '2GiB' or a number of bytes, not {size!r}")
