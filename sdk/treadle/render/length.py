"""Refuses a prompt that is too long, at a cost bounded by the context and not by the prompt."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from treadle_types.errors import ContextLengthError

CHUNK_CHARACTERS = 16_384
MAX_TOKENS_PER_CUT = 8  # more tokens than a cut in the text can add
EXACT_COUNT_CHARACTERS = 200_000  # so many are quick to count exactly


def context_length_error(tokens: int, limit: int, qualifier: str = "") -> ContextLengthError:
    return ContextLengthError(f"the prompt has {qualifier}{tokens} tokens, and the model's context holds {limit}")


def strings_in(value: object) -> list[str]:
    """The strings in JSON data, keys aside."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [text for item in value for text in strings_in(item)]
    return [value] if isinstance(value, str) else []


def _chunks(texts: Sequence[str]) -> Iterator[str]:
    return (text[start : start + CHUNK_CHARACTERS] for text in texts for start in range(0, len(text), CHUNK_CHARACTERS))


def count_up_to(maximum: int, texts: Sequence[str], encode: Callable[[str], Sequence[int]]) -> int:
    """Counts the texts' tokens, stopping once the count passes `maximum`."""
    tokens = 0
    for piece in _chunks(texts):
        if (tokens := tokens + len(encode(piece))) > maximum:
            break
    return tokens


def check_length_early(texts: Sequence[str], limit: int, encode: Callable[[str], Sequence[int]]) -> None:
    """Raises `ContextLengthError` as soon as long texts are surely past `limit`, without tokenizing them all."""
    characters = sum(map(len, texts))
    if characters <= max(EXACT_COUNT_CHARACTERS, 6 * limit):
        return
    tokens = read = pieces = 0
    for text in texts:
        for start in range(0, len(text), CHUNK_CHARACTERS):
            piece = text[start : start + CHUNK_CHARACTERS]
            tokens, read, pieces = tokens + len(encode(piece)), read + len(piece), pieces + bool(start)
            if tokens - MAX_TOKENS_PER_CUT * pieces > limit:
                raise context_length_error(tokens * characters // read, limit, "about ")
