"""How a checkpoint says that it was quantized, and whether that can be read."""

from collections.abc import Iterable

from treadle_engine.weights.checkpoint import Checkpoint, JsonSection
from treadle_types.errors import ModelError

METHODS = ("gptq", "awq", "compressed-tensors", "fp8", "mxfp4", "modelopt", "bitsandbytes")
# Where tools describe their work when config.json does not.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
AUTO_ROUND = {
    "auto_round": {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
    "auto_round:gptqmodel": {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
    "auto_round:auto_gptq": {"quant_method": "gptq"},
    "auto_round:auto_awq": {"quant_method": "awq"},
}


def described_method(checkpoint: Checkpoint) -> str | None:
    """The quantization method that config.json names. Raises `ModelError` if such weights cannot be read."""
    method = checked_method(config := quantization_config(checkpoint))
    if odd := scheme_values(config, "num_bits") - {4, 8, 16}:
        raise ModelError(f"weights of {odd.pop()} bits are not supported; those of 4 and 8 are")
    return method


def scheme_values(config: JsonSection, key: str) -> set[object]:
    """What compressed-tensors' groups of layers give for this key of their weights."""
    groups = config.section("config_groups")
    values = (groups.section(name).section("weights").get(key) for name in groups.values)
    return {tuple(value) if isinstance(value, list) else value for value in values if isinstance(value, int | list)}


def asks_for_fp4_inputs(config: JsonSection, names: Iterable[str]) -> bool:
    """Whether all of the FP4 weights were made for FP4 inputs (W4A4)."""

    def is_fp4(numbers: JsonSection) -> bool:
        return (numbers.get("num_bits"), numbers.get("type")) == (4, "float")

    groups = config.section("config_groups")
    schemes = [scheme for scheme in map(groups.section, groups.values) if is_fp4(scheme.section("weights"))]
    if schemes:
        return all(is_fp4(scheme.section("input_activations")) for scheme in schemes)
    # Model Optimizer calibrates no input scales where it quantizes only weights.
    return _algorithm(config) == "NVFP4" and any(name.endswith(".input_scale") for name in names)


def quantization_config(checkpoint: Checkpoint) -> JsonSection:
    root = JsonSection(checkpoint.config)
    if isinstance(mlx := root.get("quantization"), dict) and "bits" in mlx:  # MLX names no method
        return JsonSection({"quant_method": "mlx"})
    for config in (root, root.section("text_config")):
        for key in ("quantization_config", "compression_config"):
            if values := config.section(key).values:
                if values.get("quant_method") == "auto-round":  # it writes others' formats
                    values = {**values, **AUTO_ROUND.get(str(values.get("packing_format")), {})}
                return JsonSection({**values, "quant_method": _named_method(JsonSection(values))})
    return JsonSection({})


def _named_method(config: JsonSection) -> object:
    """Model Optimizer's releases name themselves in several ways, and some only give their algorithm.

    The first checkpoints of bitsandbytes give only their width.
    """
    method = config.get("quant_method", config.get("quant_library"))
    if method is None and (config.get("load_in_4bit") or config.get("load_in_8bit")):
        return "bitsandbytes"
    if method is None and (_algorithm(config) or config.section("producer").get("name") == "modelopt"):
        return "modelopt"
    return "modelopt" if str(method).startswith("modelopt_") else method


def _algorithm(config: JsonSection) -> str:
    return str(config.get("quant_algo", config.section("quantization").get("quant_algo", "")))


def side_file_config(checkpoint: Checkpoint) -> JsonSection:
    for file, method in SIDE_FILES.items():
        if values := checkpoint.json(file):
            return JsonSection({"quant_method": method, "bits": values.get("w_bit"), **values})
    return JsonSection({})


def checked_method(config: JsonSection) -> str | None:
    """The method's name. Raises `ModelError` if it, or one of its settings, is not supported."""
    if not config.values:
        return None
    method = str(config.get("quant_method")).lower()
    if method not in METHODS:
        raise ModelError(f"checkpoints quantized with {method:.40} are not supported; these are: {', '.join(METHODS)}")
    if method == "modelopt" and "AWQ" in _algorithm(config):  # it scales inputs, and packs integers along outputs
        raise ModelError(f"modelopt with quant_algo={_algorithm(config)!r:.60} is not supported; FP8 and NVFP4 are")
    supported: dict[str, tuple[object, ...] | None] = {
        "bits": {"gptq": (4, 8), "awq": (4,)}.get(method),
        "version": ("gemm", "GEMM") if method == "awq" else None,
        "checkpoint_format": ("gptq", "gptq_v2") if method == "gptq" else None,
        "load_in_8bit": (False,),
        "transform_config": ({},),
    }
    for key, values in supported.items():
        if values and config.get(key, values[0]) not in values:
            raise ModelError(f"{method} with {key}={config.get(key)!r:.60} is not supported")
    return method
