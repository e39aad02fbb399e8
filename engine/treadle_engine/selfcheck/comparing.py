"""A backend that runs each distinct call of an op on a device's kernels and on the reference, and compares them."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle_engine.backends.base import Backend, Batch, Heads, Latent, Matrix, Norm, PackCache, Step
from treadle_engine.backends.reference import PlainMatrix, ReferenceBackend
from treadle_engine.backends.sampling import SampleInput
from treadle_engine.platforms import Platform
from treadle_engine.quantization.formats import FLOAT_TYPES, MatrixFormat, Weight
from treadle_engine.quantization.fp4 import round_to_fp4
from treadle_engine.selfcheck import tolerances
from treadle_engine.selfcheck.weights import random_weight

CARD_ROWS, CPU_ROWS = 2048, 24  # the most rows of a case
WINDOW = 9  # real windows are longer than the sequences here, and a window's size chooses no other kernel
CAP = 1.0
BY_ROW = ("out", "x", "gate", "qkv", "ids", "positions", "rotary", "starts", "router_input")
KEPT = ("table", "frequencies", "cache", "state", "slopes")  # float arguments that are not made random


class MatrixPair(NamedTuple):
    """One random weight, as each of the two backends holds it."""

    form: MatrixFormat
    tested: Matrix
    reference: Matrix


class Fp4InputMatrix(PlainMatrix):
    """The reference's matrix where the tested one rounds inputs to FP4. A limit that allowed for that would be 20%."""

    def product(self, x: Tensor, expert: int = 0) -> Tensor:
        assert self.form.coding
        return super().product(round_to_fp4(x, self.form.coding.group), expert)


class ComparingBackend:
    """Stands in for the backend `tested`, so that a model's own code names the cases.

    The tested kernels get the model's own buffers, with their dtypes and strides, filled with random numbers. No
    matrix is read from the checkpoint. Layers of one shape share a matrix and a cache, and only the first one runs.
    """

    overlaps = reads_matrices = False

    def __init__(self, tested: Backend, platform: Platform, send: Callable[..., None]) -> None:
        self.name, self.device, self.platform = tested.name, tested.device, platform
        self.max_rows = CPU_ROWS if platform.device == "cpu" else CARD_ROWS
        self._tested, self._reference, self._send = tested, ReferenceBackend(tested.device), send
        self._matrices: dict[object, MatrixPair] = {}
        self._caches: dict[object, Tensor] = {}
        self._reference_copies: dict[int, Tensor] = {}  # of caches and states, by the address of the tested one
        self._cache_dtypes: dict[int, str] = {}
        self._cache_operands: dict[int, list[torch.dtype]] = {}
        self._done: set[object] = set()

    def resolve_dtype(self, requested: str, stored: str) -> str:
        return self._tested.resolve_dtype(requested, stored)

    def buffer(self, rows: int, width: int, precise: bool = False) -> Tensor:
        return self._tested.buffer(rows, width, precise).normal_()

    def matrix(
        self,
        form: MatrixFormat,
        load: Callable[[], Weight] | None = None,
        bias: Tensor | None = None,
        pack_cache: PackCache | None = None,
    ) -> MatrixPair:
        if (key := (form, bias is None)) not in self._matrices:
            weight, bias = random_weight(form, self.device), None if bias is None else torch.randn_like(bias) / 2
            tested, reference = (ops.matrix(form, lambda: weight, bias) for ops in (self._tested, self._reference))
            if tolerances.operand_dtype(form, tested) == torch.float4_e2m1fn_x2:
                reference = Fp4InputMatrix(form, reference.weight, reference.bias)
            self._matrices[key] = MatrixPair(form, tested, reference)
        return self._matrices[key]

    def kv_cache(self, pages: int, heads: Heads, dtype: str) -> Tensor:
        return self._cache("kv_cache", pages, heads, dtype)

    def latent_cache(self, pages: int, latent: Latent, dtype: str) -> Tensor:
        return self._cache("latent_cache", pages, latent, dtype)

    def record(self, step: Step, max_rows: int) -> Step:
        return step

    def __getattr__(self, op: str) -> Callable[..., None]:
        """Every other op of `Backend`. Each writes its result to its first argument."""
        return partial(self._compare, op, inspect.signature(getattr(self._reference, op)))

    def compare_sampling(self, vocabulary: int, draws: Sequence[SampleInput]) -> None:
        """A token is right if the reference gives it for a `uniform` that differs by no more than rounding."""
        self._send("begin", case := f"sample(vocabulary={vocabulary})")
        logits = 4 * torch.randn(len(draws), vocabulary, device=self.device)
        actual = self._tested.sample(logits.clone(), draws)
        lows, highs = (
            self._reference.sample(logits.clone(), [draw._replace(uniform=draw.uniform + shift) for draw in draws])
            for shift in (-1e-3, 1e-3)
        )
        errors = [
            abs(drawn.certainty - low.certainty) / 1e-3 if drawn.token == low.token else 0.0
            for drawn, low in zip(actual, lows, strict=True)
        ]
        bounded = zip(actual, lows, highs, strict=True)
        right = all(low.token <= drawn.token <= high.token for drawn, low, high in bounded)
        self._send("error", case, max(errors) if right and sum(errors) < tolerances.WORST else tolerances.WORST)

    def _cache(self, op: str, pages: int, shape: Heads | Latent, dtype: str) -> Tensor:
        if (key := (op, pages, shape, dtype)) not in self._caches:
            cache, copy = (getattr(ops, op)(pages, shape, dtype) for ops in (self._tested, self._reference))
            self._caches[key], self._reference_copies[cache.data_ptr()] = cache, copy
            self._cache_dtypes[cache.data_ptr()] = dtype
        return self._caches[key]

    def _compare(self, op: str, signature: inspect.Signature, *positional: Any, **named: Any) -> None:
        arguments = self._shortened(dict(signature.bind(*positional, **named).arguments))
        out, batch = next(iter(arguments.values())), arguments.get("batch")
        case = f"{op}({', '.join(filter(None, (self._describe(*item) for item in arguments.items())))})"
        step = batch and (batch.positions.numpy().tobytes(), batch.tables.numpy().tobytes())
        cache = None if arguments.get("cache") is None else arguments["cache"].data_ptr()
        if not len(out) or (key := (case, len(out), step, cache)) in self._done:
            return
        self._done.add(key)
        self._send("begin", f"{case} on {len(out)} rows")
        for name, value in arguments.items():
            _randomize(name, value)

        expected = {name: self._for_reference(name, value) for name, value in arguments.items()}
        getattr(self._reference, op)(**expected)
        tested = {name: _replace_matrices(value, "tested") for name, value in arguments.items()}
        replay = self._tested.record(lambda _: getattr(self._tested, op)(**tested), len(out))
        before = [(tensor, tensor.clone()) for tensor in (out, arguments.get("state")) if tensor is not None]
        # Where two experts' scores differ only by rounding, a right kernel may choose either.
        spared = (len(out) + 96) // 128 if op == "moe" else 0
        error, allowed = 0.0, self._tolerance(op, arguments)
        for _ in range(2 if self.platform.graphs else 1):  # the second run replays the graph that the first captured
            for tensor, values in before:
                tensor.copy_(values)
            replay(len(out))
            error = max(error, tolerances.relative_error(out, next(iter(expected.values())), allowed, spared))
        self._send("error", case, error)

    def _shortened(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Limits the rows, and the arguments that would make a right result differ from the reference's."""
        if arguments.get("batch") is None:  # otherwise a later step reads what this one writes
            for name in BY_ROW:
                if arguments.get(name) is not None:
                    arguments[name] = arguments[name][: self.max_rows]
        if arguments.get("window"):
            arguments["window"] = WINDOW
        if sparsity := arguments.get("sparsity"):  # or all of these sequences' keys would be local
            arguments["sparsity"] = sparsity._replace(local=1)
        if arguments.get("cap"):  # a real cap is so high that these scores would not meet it
            arguments["cap"] = CAP
        if (up := arguments.get("up")) and up.expand_from:  # so that both forms run
            arguments["up"] = up._replace(expand_from=min(up.expand_from, self.max_rows // 2))
        if "scale" in arguments and (shape := arguments.get("heads") or arguments.get("latent")):
            arguments["scale"] = min(arguments["scale"], shape.size**-0.5)  # or random scores are sharper than real
        return arguments

    def _for_reference(self, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return _replace_matrices(value, "reference")
        if name in ("cache", "state"):
            if value.data_ptr() not in self._reference_copies:
                self._reference_copies[value.data_ptr()] = torch.zeros_like(value)
            return self._reference_copies[value.data_ptr()]
        if name == "table":
            return value
        return value.to(torch.float32, copy=True) if value.is_floating_point() else value.clone()

    def _tolerance(self, op: str, arguments: dict[str, Any]) -> float:
        dtypes = [value.dtype for name, value in arguments.items() if isinstance(value, Tensor) and name not in KEPT]
        parts = [part for value in arguments.values() for part in (value, *(value if isinstance(value, tuple) else ()))]
        operands = [tolerances.operand_dtype(part.form, part.tested) for part in parts if isinstance(part, MatrixPair)]
        if op == "rope" or "cache" not in arguments:  # what rope writes to the cache is checked by attention
            return tolerances.tolerance(op, dtypes, operands)
        address = arguments["cache"].data_ptr()
        if op == "latent_prepare":  # the error of its products stays in the cache
            self._cache_operands[address] = operands
            return tolerances.tolerance(op, dtypes, operands)
        cache_dtype = self._cache_dtypes[address]
        dtypes.append(FLOAT_TYPES.get(cache_dtype, torch.float32))
        operands += self._cache_operands.get(address, [])
        return tolerances.tolerance(op, dtypes, operands) + tolerances.BYTE_CACHES.get(cache_dtype, 0)

    def _describe(self, name: str, value: Any) -> str:
        """The part of a case's name for one argument: all that may choose another kernel, and "" if nothing does."""
        match value:
            case float() if name == "cap" and value:
                return name
            case None | False | float() | Batch():
                return ""
            case Tensor() if name == "cache":
                return f"cache={self._cache_dtypes[value.data_ptr()]}"
            case Tensor() if value.ndim == 2 and value.is_floating_point():
                stride = f" of {value.stride(0)}" if value.stride(0) != value.shape[1] else ""
                return f"{name}={str(value.dtype).removeprefix('torch.')}[{value.shape[1]}{stride}]"
            case Tensor() | True:
                return name
            case MatrixPair(form, _, reference):
                coding = form.coding
                number = f"{coding.bits}-bit {coding.levels} in groups of {coding.group}" if coding else form.number
                flags = {"gated": form.gated, "bias": reference.bias is not None}
                flags |= {"offsets": coding.offsets, "ordered": coding.ordered} if coding else {}
                flags |= {"W4A4": isinstance(reference, Fp4InputMatrix)}
                shape = [form.experts] * (form.experts > 1) + [form.rows, form.inputs]
                return " ".join([f"{name}={number}{shape}", *(flag for flag, is_set in flags.items() if is_set)])
            case tuple() if hasattr(value, "_asdict"):
                members = (self._describe(*field) for field in value._asdict().items())
                return f"{name}=({', '.join(filter(None, members))})"
            case tuple() | list():
                return f"{name}={len(value)}"
        return f"{name}={value}" if value not in (0, "none") else ""


def _randomize(name: str, value: Any) -> None:
    """Fills an argument in place, so that the verdict does not depend on a checkpoint's values."""
    if isinstance(value, Norm):
        value.weight.uniform_(0.5, 1.5)
        _randomize("bias", value.bias)
    elif isinstance(value, Tensor) and value.is_floating_point() and name not in KEPT:
        value.normal_(std=0.25 if name == "out" else 1.0)  # what an op adds to should not hide its error
    elif isinstance(value, tuple | list):
        for part in value:
            if isinstance(part, Norm):
                _randomize(name, part)


def _replace_matrices(value: Any, side: str) -> Any:
    if isinstance(value, MatrixPair):
        return getattr(value, side)
    if isinstance(value, tuple) and any(isinstance(part, MatrixPair) for part in value):
        return type(value)(*(_replace_matrices(part, side) for part in value))
    return value
