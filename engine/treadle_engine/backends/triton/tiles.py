"""Tile sizes, from the platform's capabilities and the op's shape. Nothing is tuned by running it."""

from typing import NamedTuple

from treadle_engine.platforms import Platform


class Tile(NamedTuple):
    """The block of the result that one program computes, and its launch options."""

    rows: int
    columns: int
    warps: int = 4
    stages: int = 1

    def grid(self, rows: int, width: int) -> tuple[int, int]:
        return -(-rows // self.rows), -(-width // self.columns)

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}

    @property
    def constants(self) -> dict[str, int]:
        return {"ROWS": self.rows, "COLUMNS": self.columns, **self.options}


def power_of_two(minimum: int, floor: int = 1) -> int:
    """The smallest power of two that is at least `minimum`, or `floor` if that is larger."""
    return max(floor, 1 << (minimum - 1).bit_length())


def elements(platform: Platform) -> int:
    """The elements in a tile of a memory-bound op. It is large for the interpreter, whose cost is per program."""
    return 16384 if platform.interpreted else 1024


def _buffers(platform: Platform, stages: int) -> int:
    """The shared-memory buffers that `stages` pipeline stages need. Of two, the second usually waits in registers."""
    return 1 if stages == 2 and (platform.stages > 2 or platform.shared_memory <= 64 << 10) else stages


def flat(platform: Platform, width: int, times: int = 1) -> Tile:
    """The tile of an elementwise op."""
    columns = min(power_of_two(width, 16), times * elements(platform))
    return Tile(times * elements(platform) // columns, columns)


def whole_rows(platform: Platform, width: int) -> Tile:
    """The tile of an op that reduces over each row."""
    columns = power_of_two(width, 16)
    return Tile(max(1, elements(platform) // columns), columns, 4 if columns < 4096 else 8)


def attention(
    platform: Platform,
    rows: int,
    size: int,
    rope_dim: int,
    query_bytes: int,
    cache_bytes: int,
    value_size: int | None = None,
) -> Tile:
    """The tile of attention: at most `rows` queries, by keys. The sizes are padded to powers of two.

    By default values are as wide as keys, or with a `rope_dim` are the keys themselves.
    """
    if platform.interpreted:
        return Tile(rows, 128)
    if not platform.matrix_units:  # Triton then widens both operands before it stages them
        query_bytes = cache_bytes = 4
    converted = query_bytes if cache_bytes != query_bytes else 0
    if query_bytes == 4:  # multiplied without the matrix units, in code that grows with the tile
        rows, keys = min(rows, 32), 32
    else:
        rows = min(rows, max(16, 16384 // max(size, value_size or 0)))  # the results must fit in registers
        keys = 128 if rows == 128 and not converted and platform.shared_memory > 192 << 10 else 64

    def shared_bytes(buffers: int) -> int:
        reserved_bytes = {1: 0, 2: 8192}.get(buffers, 2048)  # for barriers, and for padding against bank conflicts
        key_bytes = (size + rope_dim + (value_size or (0 if rope_dim else size))) * (buffers * cache_bytes + converted)
        return rows * (size + rope_dim) * query_bytes + keys * key_bytes + reserved_bytes

    stages = min(platform.stages, 3)
    while shared_bytes(_buffers(platform, stages)) > platform.shared_memory:
        if keys > 32 and 2 * keys >= rows:
            keys //= 2
        elif rows > 16:
            rows //= 2
        elif keys > 16:
            keys //= 2
        elif rows > 8 and not platform.matrix_units:  # those need 16
            rows //= 2
        elif stages > 1:
            stages -= 1
        else:
            break
    return Tile(rows, keys, 8 if rows * max(size, 128) >= 16384 else 4, stages)


def product(platform: Platform, rows: int, slab: int, input_bytes: int, weight_bytes: float) -> Tile:
    """The tile of a matrix product, tokens by outputs, for about `rows` tokens an expert and `slab` inputs a step."""
    if platform.interpreted:
        return Tile(min(power_of_two(rows, 16), 128), 128)
    if input_bytes == 4 or not platform.matrix_units:
        return Tile(16 if rows <= 16 else 32, 32, 4, 1 if slab > 64 else min(platform.stages, 2))
    rows = min(power_of_two(rows, 16), 128)
    columns, stages = 64 if rows <= 32 else 128, platform.stages
    shared_bytes = 0.85 * platform.shared_memory  # scales and the epilogue take the rest
    while _buffers(platform, stages) * slab * (rows * input_bytes + columns * weight_bytes) > shared_bytes:
        if stages > (2 if slab >= 256 else 3):
            stages -= 1
        elif rows > 32:
            rows //= 2
        elif stages > 1:
            stages -= 1
        else:
            break
    return Tile(rows, columns, columns // 16, stages)


def fp4_product(platform: Platform, rows: int) -> Tile:
    """The tile of a product of FP4 by FP4. On sm_100, only tiles of 128 outputs get the block-scaled instruction."""
    rows = min(power_of_two(rows, 16), 128)
    return Tile(rows, 128, 8 if rows == 128 else 4, platform.stages)


def gemv(platform: Platform, slabs: int, plane: int) -> Tile:
    """The tile, slabs by outputs, of a matrix-vector product. A thread reads 16 bytes of each output's row."""
    slab_tile = min(power_of_two(slabs), 1024 // plane)
    return Tile(slab_tile, 16 if platform.interpreted else 8, max(1, slab_tile * plane // 256))


def splits(platform: Platform, programs: int, slabs: int) -> int:
    """The split-K factor of a product, so that a few tokens still keep every processor busy."""
    count = 1
    while count < 8 and programs * count < 2 * platform.processors and slabs >= 4 * count:
        count *= 2
    return count
