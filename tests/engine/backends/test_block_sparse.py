"""Block-sparse attention and GeGELU, on every instruction set that this CPU runs and on Triton."""

import pytest
import torch

from tests.engine.backends.accelerated import triton_backend
from tests.engine.backends.test_ops import (
    BYTE_CACHES,
    ISAS,
    REFERENCE,
    agree,
    batches,
    paged_steps,
    poisoned,
    random_matrix,
)
from treadle_engine.backends.base import BlockSparsity, Heads
from treadle_engine.quantization.formats import MatrixFormat
from treadle_engine.scheduling.plan import PAGE_TOKENS

STEPS = [[(0, 150), (0, 1)], [(150, 1), (1, 70)], [(151, 12), (71, 3)]]
PATTERN = BlockSparsity(block=16, local=2, stride=4, offset=1, step=1)


def native(isa, **options):
    from treadle_engine.backends.native import NativeBackend

    return NativeBackend(isa, **options)


@pytest.fixture(params=[*ISAS, "triton"])
def backend(request):
    return triton_backend() if request.param == "triton" else native(request.param)


@pytest.mark.parametrize(
    ("heads", "pattern"),
    [
        (Heads(4, 2, 24), PATTERN),
        (Heads(3, 1, 22), BlockSparsity(48, 1, 2, 1, 0)),  # all heads alike
        (Heads(5, 1, 16), BlockSparsity(16, 3, 6, 5, 2)),  # more heads than they have sets of blocks
        (Heads(2, 2, 64), BlockSparsity(144, 1, 2, 0, 1)),
    ],
    ids=str,
)
def test_patterns(backend, heads, pattern):
    agree(backend, lambda ops: paged_steps(ops, heads, "float32", 0, STEPS, sparsity=pattern), 2e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-3), *BYTE_CACHES])
def test_every_type_of_cache(backend, dtype, tolerance):
    steps = [[(0, 90)], [(90, 1)]]
    agree(backend, lambda ops: paged_steps(ops, Heads(2, 1, 32), dtype, 0, steps, sparsity=PATTERN), tolerance)


def test_a_pattern_goes_with_every_other_kind_of_score(backend):
    scoring = {"cap": 4.0, "slopes": torch.tensor([0.06, 0.004]), "distance_bias": torch.randn(2, 81)}
    options = {"sinks": True, "spans": True, "sparsity": PATTERN, **scoring}
    agree(backend, lambda ops: paged_steps(ops, Heads(2, 1, 24), "float32", 87, STEPS, **options), 4e-5)


@pytest.mark.parametrize("rows", [1, 5, 70])
@pytest.mark.parametrize("pattern", [BlockSparsity(64, 2, 8, 1, 1), BlockSparsity(16, 3, 40, 7, 0)], ids=str)
def test_pages_that_no_query_sees_are_not_read(backend, pattern, rows):
    """Their values are NaN, which a weight of zero would not hide. The context is long enough to be split."""
    heads, length = Heads(4, 1, 16), 1100
    block, local, stride, offset, step = pattern
    unseen = [
        page
        for page in range(((length - rows) // block + 1 - local) * block // PAGE_TOKENS)
        if all((page * PAGE_TOKENS // block + offset + head * step) % stride for head in range(heads.queries))
    ]
    assert len(unseen) >= 28

    def compute(ops):
        (_, whole), (_, last) = batches([[(0, length)], [(length - rows, rows)]])
        cache, qkv = poisoned(ops.kv_cache(80, heads, "float32")), torch.randn(length, heads.qkv_width)
        ops.rope(qkv, heads, cache, whole, None)
        if ops is not REFERENCE:
            cache[whole.pages[unseen]] = torch.nan
        out = torch.empty(rows, heads.queries * heads.size)
        ops.attention(out, qkv[-rows:], heads, cache, last, 0.25, sparsity=pattern)
        return out

    agree(backend, compute, 2e-5)


@pytest.mark.parametrize("isa", ISAS)
def test_an_invariant_backend_gives_the_same_bits_in_any_chunks(isa):
    ops, heads = native(isa, invariant=True), Heads(4, 2, 32)
    qkv = torch.randn(150, heads.qkv_width)

    def attend(steps):
        cache, results = ops.kv_cache(80, heads, "float16"), []
        for rows, batch in batches(steps):
            results.append(torch.empty(rows, heads.queries * heads.size))
            ops.rope(own := qkv[batch.positions], heads, cache, batch, None)
            ops.attention(results[-1], own, heads, cache, batch, 0.2, sparsity=PATTERN)
        return torch.cat(results)

    assert torch.equal(attend([[(0, 150)]]), attend([[(0, 30)], [(30, 1)], [(31, 118)], [(149, 1)]]))


@pytest.mark.parametrize("isa", ISAS[:1])
@pytest.mark.parametrize("change", [{"block": 24}, {"block": 0}, {"local": 0}, {"stride": 0}, {"step": -1}], ids=str)
def test_a_wrong_pattern_never_reaches_a_kernel(isa, change):
    with pytest.raises(ValueError, match="pattern is out of range"):
        paged_steps(native(isa), Heads(1, 1, 16), "float32", 0, STEPS, sparsity=PATTERN._replace(**change))


@pytest.mark.parametrize("activation", ["gegelu", "clamped_silu"])
def test_gates_and_ups_are_clamped_whether_fused_or_apart(backend, activation):
    def compute(ops):
        matrix, x = random_matrix(ops, MatrixFormat("float32", 40, 30, True)), 25 * torch.randn(7, 30)
        fused, apart, both = torch.empty(7, 40), torch.empty(7, 40), torch.empty(7, 80)
        ops.linear(fused, x, matrix, activation, 0.5)
        ops.linear(both, x, matrix)
        ops.blend(apart, both[:, 40:], both[:, :40], activation, 0.5)
        torch.testing.assert_close(apart, fused, atol=1e-3, rtol=1e-4)
        return fused

    agree(backend, compute)
