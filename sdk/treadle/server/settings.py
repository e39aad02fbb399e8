"""What the operator decides. The defaults trust no client."""

from dataclasses import dataclass, field

from treadle_multimodal import MediaPolicy


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    api_key: str | None = field(default=None, repr=False)
    max_body: int = 384 << 20
    max_nesting: int = 256
    media: MediaPolicy = field(default=MediaPolicy(files=False, private_hosts=frozenset()))
