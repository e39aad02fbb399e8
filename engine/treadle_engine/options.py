"""How to load a model: the keywords of `LLM` that concern the engine."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class EngineOptions:
    quantization: str | None = None
    device: str = "auto"
    backend: str = "auto"
    dtype: str = "auto"
    kv_dtype: str = "auto"
    kv_cache_size: str | int = "auto"
    max_context: int | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    step_tokens: int = 512  # the most tokens in one forward pass
    max_sequences: int = 128  # the most sequences in one forward pass
    max_waiting: int = 4096
    encoder_cache_size: str | int = "256MiB"
