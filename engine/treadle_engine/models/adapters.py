"""LoRA adapters as PEFT saves them.

The adapters in use are stacked into one pair of matrices for each projection. Every row goes through all of them, and
a mask between the two keeps its own adapter's columns, so a batch may mix adapters and needs no op of its own.
"""

import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from treadle_engine.backends.base import Backend, Matrix
from treadle_engine.models.config import Config
from treadle_engine.models.layers.base import Projection
from treadle_engine.models.layers.parts import WeightScope
from treadle_engine.models.layers.stages import stage_layers
from treadle_engine.quantization.formats import FLOAT_TYPES, MatrixFormat, round_up
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_engine.weights.fingerprints import fingerprint
from treadle_engine.weights.safetensors.tensors import SafetensorsReader
from treadle_types.errors import ModelError, RequestError

MAX_STACKED = 8  # adapters kept ready, unless one step needs more
MAX_LORA_RANK = 1024
FLOAT16_MAX = torch.finfo(torch.float16).max
# Options that change what an adapter computes, in ways that are not done here.
UNSUPPORTED_OPTIONS = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "layer_replication",
    "alora_invocation_tokens",
    "trainable_token_indices",
    "target_parameters",
    "use_qalora",
    "arrow_config",
    "kasa_config",
    "use_bdlora",
)
# The others, such as PiSSA, also change the base model's weights, which the adapter's file does not hold.
SUPPORTED_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_DECODER_WEIGHT = re.compile(
    r"(?:(?:base_model|model|language_model|text_model|transformer)\.)*((?:layers|h|blocks)\.(\d{1,9})\..+)\.lora_A\.weight"
)


@dataclass(frozen=True)
class Adapter:
    """One LoRA adapter. `layers` maps a layer's name to its A [rank, inputs], B [outputs, rank] and scale."""

    layers: Mapping[str, tuple[Tensor, Tensor, float]]
    width: int  # the largest total rank in any fused projection. Even, as bfloat16 is summed in pairs


class AdapterId(int):
    """An adapter's id. Whoever holds it, as a request does, keeps the adapter's weights in memory."""

    adapter: Adapter


@dataclass(frozen=True)
class AdapterStack:
    """Several adapters, concatenated along their ranks."""

    places: Mapping[int, int]  # each adapter's row of `masks`; row 0, of no adapter, is all zeros
    masks: Tensor  # [adapters + 1, total rank], 1 in an adapter's own columns
    matrices: Mapping[Projection, tuple[Matrix, Matrix]]  # A [total rank, inputs] and B [outputs, total rank]


class AdapterManager:
    """Loads a model's adapters, and keeps the recently used ones stacked. The others go once no request needs them."""

    def __init__(self, backend: Backend, dtype: str, parts: WeightScope) -> None:
        self._backend, self._dtype, self._prefix, self._projections = backend, dtype, parts.prefix, parts.projections
        self._other_stages_layers = set(range(len(parts.spec.layers))) - set(stage_layers(parts.spec, parts.split))
        self._numbers: dict[object, int] = {}
        self._adapters = WeakValueDictionary[int, Adapter]()
        self._recent: dict[int, Adapter] = {}
        self._stack: AdapterStack | None = None
        self._lock = threading.Lock()

    def number(self, name: str) -> int:
        """Loads an adapter if need be, and returns its `AdapterId`, from 1. One that was saved again gets a new id."""
        try:
            checkpoint = Checkpoint.open(name, described_by="adapter_config.json")
            files = checkpoint.file("adapter_model.safetensors"), checkpoint.file("adapter_config.json")
            key = tuple((file.resolve(), fingerprint(file)) for file in files)
            with self._lock:
                adapter = self._adapters.get(self._numbers.get(key, 0)) or self._read(
                    Config(checkpoint.json(files[1].name)), SafetensorsReader(name, files[:1])
                )
                number = self._numbers.setdefault(key, len(self._numbers) + 1)
                self._adapters[number] = adapter
        except ModelError as error:
            raise RequestError(f"adapter {name!r} cannot be used: {error}") from error
        adapter_id = AdapterId(number)
        adapter_id.adapter = adapter
        return adapter_id

    def stack(self, wanted: set[int]) -> AdapterStack:
        """A stack that holds at least the `wanted` adapters."""
        for number in map(int, wanted):  # plain ids, which hold nothing
            self._recent[number] = self._recent.pop(number, self._adapters[number])
        if self._stack is None or not wanted <= self._stack.places.keys():
            self._recent = dict(list(self._recent.items())[-max(MAX_STACKED, len(wanted)) :])
            self._stack = self._build(list(self._recent))
        return self._stack

    def _read(self, config: Config, tensors: SafetensorsReader) -> Adapter:
        if config.get("peft_type", "LORA") != "LORA":
            raise ModelError(f"its peft_type is {config.get('peft_type')!r:.40}, and only LORA is supported")
        for option in filter(config.get, UNSUPPORTED_OPTIONS):
            raise ModelError(f"{option} is not supported")
        if str(start := config.get("init_lora_weights", True)).lower() not in SUPPORTED_INITS:
            raise ModelError(f"init_lora_weights={start!r:.40} is not supported; save it converted to plain LoRA")
        shapes = {part.layer: part.shape for projection in self._projections for part in projection.parts}
        layers = {}
        for name in (name for name in tensors.stored if name.endswith(".lora_A.weight")):
            match = _DECODER_WEIGHT.fullmatch(name.replace(self._prefix, "model.", 1))  # Mamba's is `backbone.`
            up_name = name.replace("lora_A", "lora_B")
            if match and (layer := self._prefix + match[1]) in shapes:
                module = name.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
                rank = _setting(config, "r", "rank_pattern", module).size("r", 8, MAX_LORA_RANK)
                alpha = _setting(config, "lora_alpha", "alpha_pattern", module).number("lora_alpha", 8)
                scale, (outputs, inputs) = alpha / (rank**0.5 if config.flag("use_rslora") else rank), shapes[layer]
                down, up = tensors.claim(name, (rank, inputs))(), tensors.claim(up_name, (outputs, rank))()
                # Rows of other adapters multiply these by zero, which must give zero.
                if not (down.float().abs().max() < FLOAT16_MAX and up.float().abs().max() * scale < FLOAT16_MAX):
                    raise ModelError(f"{module} holds values that are not finite, or far too large")
                layers[layer] = down, up, scale
            # Training on text leaves a tower's share of an adapter at zero.
            elif (match and int(match[2]) in self._other_stages_layers) or not tensors.claim(up_name, None)().any():
                tensors.claimed |= {name, up_name}
            else:
                raise _unsupported_layer(name)
        for name in sorted(tensors.stored.keys() - tensors.claimed):
            raise _unsupported_layer(name)
        if not tensors.claimed:
            raise ModelError("it has no weights")
        ranks = (
            sum(len(layers[part.layer][0]) for part in projection.parts if part.layer in layers)
            for projection in self._projections
        )
        return Adapter(layers, round_up(max(1, *ranks), 2))

    def _build(self, numbers: list[int]) -> AdapterStack:
        adapters = [self._recent[number] for number in numbers]
        owners = torch.repeat_interleave(torch.tensor([adapter.width for adapter in adapters])) + 1
        matrices = {}
        for projection in self._projections:
            if any(part.layer in adapter.layers for adapter in adapters for part in projection.parts):
                downs, ups = zip(*map(partial(_fused, projection), adapters), strict=True)
                matrices[projection] = self._matrix(torch.cat(downs)), self._matrix(torch.cat(ups, 1))
        masks = (torch.arange(len(numbers) + 1)[:, None] == owners).float().to(self._backend.device)
        return AdapterStack({number: place for place, number in enumerate([0, *numbers])}, masks, matrices)

    def _matrix(self, weight: Tensor) -> Matrix:
        form = MatrixFormat(self._dtype, len(weight), weight.shape[1])
        return self._backend.matrix(form, lambda: weight.to(FLOAT_TYPES[self._dtype]))


def _fused(projection: Projection, adapter: Adapter) -> tuple[Tensor, Tensor]:
    """An adapter's A [width, inputs] and block-diagonal B [rows, width] for the layers of one fused projection."""
    downs, ups = torch.zeros(adapter.width, projection.inputs), torch.zeros(projection.rows, adapter.width)
    row = column = 0
    for part in projection.parts:
        if part.layer in adapter.layers:
            down, up, scale = adapter.layers[part.layer]
            downs[column : column + len(down)] = down[:, part.columns] if part.columns else down
            ups[row : row + part.count, column : column + len(down)] = part.select_rows(up).float() * scale
            column += len(down)
        row += part.count
    return downs, ups


def _unsupported_layer(name: str) -> ModelError:
    return ModelError(f"{name} changes a part that takes no adapter; attention, recurrent and dense MLP layers do")


def _setting(config: Config, key: str, exceptions: str, module: str) -> Config:
    """The config from which to read `key` for this module: the first matching pattern in `exceptions` overrides it."""
    import regex  # slow to import, and unlike `re` it takes a time limit

    patterns = config.section(exceptions).values
    try:
        matching = (pattern for pattern in patterns if regex.fullmatch(rf"(.*\.)?({pattern})", module, timeout=0.1))
        return Config({key: patterns[pattern]}) if (pattern := next(matching, None)) else config
    except (regex.error, TimeoutError) as error:
        raise ModelError(f"{exceptions} cannot be matched: {error}") from error
