"""Where media may come from, and how large it may be."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from treadle_types.errors import MediaError


class PrivateAddressError(MediaError):
    """A host has an address that is not public, and the policy does not allow it one."""


@dataclass(frozen=True, slots=True, kw_only=True)
class MediaPolicy:
    """Where media may come from, and the limits on its size.

    Where `files` or `private_hosts` is None, the program's own objects may name any file or host, and message
    dictionaries may name none. Any other value applies to both. The `check_` methods raise `MediaError`.
    """

    files: bool | Path | None = None  # any local file, none, or those under one folder
    private_hosts: bool | Collection[str] | None = None  # the hosts that may have an address that is not public
    max_bytes: int = 384 << 20  # of a file in memory; local audio and video are read in place
    max_pixels: int = 256_000_000
    max_pages: int = 2048  # pages or video frames decoded from one file
    # These three are shared by a mail, an archive, a PDF or an office file, and all the files inside it.
    max_depth: int = 8  # of files inside files
    max_attachments: int = 2048
    max_unpacked_bytes: int = 256 << 20
    max_seconds: float = 4 * 3600.0  # of audio
    max_items: int = 256  # in one prompt
    max_item_tokens: int | None = None  # the budget of an item that has no smaller one
    timeout: float = 30.0  # seconds for a whole download, redirects included
    isolated: bool = False  # decode in subprocesses, which can be killed
    decode_timeout: float = 60.0  # seconds that such a subprocess gets for one page, frame or stretch of sound

    def __post_init__(self) -> None:
        if self.private_hosts is not True and self.private_hosts is not None:
            hosts = [self.private_hosts] if isinstance(self.private_hosts, str) else self.private_hosts or ()
            object.__setattr__(self, "private_hosts", frozenset(host.lower() for host in hosts))

    def for_source(self, trusted: bool) -> "MediaPolicy":
        """Returns the policy with each None resolved for a trusted or an untrusted source."""
        files = trusted if self.files is None else self.files
        return replace(self, files=files, private_hosts=trusted if self.private_hosts is None else self.private_hosts)

    def trusts(self, host: str) -> bool:
        """Whether a host may have a private address."""
        hosts = self.private_hosts
        return host.lower() in hosts if isinstance(hosts, Collection) else hosts is True

    def check_size(self, size: int, name: str) -> None:
        if size > self.max_bytes:
            raise MediaError(f"{name} is larger than the limit of {self.max_bytes:,} bytes")

    def check_items(self, count: int) -> None:
        if count > self.max_items:
            raise MediaError(f"the prompt has {count:,} media items, over the limit of {self.max_items:,}")

    def check_seconds(self, seconds: float, name: str) -> None:
        if seconds > self.max_seconds:
            raise MediaError(f"{name} is longer than the limit of {self.max_seconds / 3600:g} hours")

    def check_pixels(self, width: int, height: int, name: str) -> None:
        if width * height > self.max_pixels:
            raise MediaError(f"{name} is {width}x{height}, over the limit of {self.max_pixels / 1e6:g} megapixels")
        if width * height <= 0:
            raise MediaError(f"{name} has no pixels")


DEFAULT_POLICY = MediaPolicy()


def one_line(error: BaseException) -> str:
    """Returns an error's message as one short line."""
    return " ".join(str(getattr(error, "strerror", None) or error).split())[:200] or type(error).__name__
