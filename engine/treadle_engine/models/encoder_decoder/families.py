"""T5 and BART, each as a function from its config to an `EncoderDecoderSpec`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from treadle_engine.backends.base import Heads
from treadle_engine.models.config import Config
from treadle_engine.models.encoder_decoder.layers import BlockNames, StackLayerSpec
from treadle_types.errors import ModelError

MAX_RELATIVE_CONTEXT = 1 << 14  # relative positions set no limit, but a prompt must fit in one step


@dataclass(frozen=True)
class StackSpec:
    """An encoder or a decoder. Names are those below its own, and a part with no name is absent."""

    layer: StackLayerSpec
    layers: int
    layer_name: str
    position_table: str = ""
    embedding_norm: str = ""
    bias_table: str = ""  # a bias on self-attention's scores for each bucket of distances, which all layers share
    final_norm: str = ""


@dataclass(frozen=True)
class EncoderDecoderSpec:
    """The architecture of an encoder-decoder model, in terms that both families share."""

    encoder: StackSpec
    decoder: StackSpec
    vocabulary: int
    context: int  # the tokens of a prompt, and apart from those the decoder's
    max_context: int
    position_offset: int = 0  # the row of position 0 in the position tables
    buckets: int = 0
    max_distance: int = 0  # the last bucket has all distances from here on
    embedding_scale: float = 1.0
    logit_scale: float = 1.0


def t5(config: Config) -> EncoderDecoderSpec:
    def attention(index: int, kind: str) -> BlockNames:
        query, key, value, out = (f"layer.{index}.{kind}.{part}" for part in "qkvo")
        return BlockNames(f"layer.{index}.layer_norm", (query, key, value), out)

    def mlp(index: int) -> BlockNames:
        ups = tuple(f"layer.{index}.DenseReluDense.{part}" for part in (("wi_0", "wi_1") if gated else ("wi",)))
        return BlockNames(f"layer.{index}.layer_norm", ups, f"layer.{index}.DenseReluDense.wo")

    kind = str(config.get("feed_forward_proj", "relu"))
    gated, width, heads = (
        kind.startswith("gated-"),
        config.size("d_model", 512),
        config.size("num_heads", 8, maximum=4096),
    )
    layer = StackLayerSpec(
        attention(0, "SelfAttention"),
        None,
        mlp(1),
        width,
        Heads(heads, heads, config.size("d_kv", 64, maximum=4096)),
        config.size("d_ff", 2048),
        config.activation("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")),
        config.number("layer_norm_epsilon", 1e-6),
        scale=1.0,
        centred=False,
    )
    bias = "block.0.layer.0.SelfAttention.relative_attention_bias"
    layers = config.size("num_layers", 6, maximum=4096)
    encoder = StackSpec(layer, layers, "block", bias_table=bias, final_norm="final_layer_norm")
    layer = replace(layer, cross_attention=attention(1, "EncDecAttention"), mlp=mlp(2))
    buckets = config.size("relative_attention_num_buckets", 32, maximum=4096)
    distance = config.size("relative_attention_max_distance", 128, maximum=MAX_RELATIVE_CONTEXT)
    if not 2 <= buckets // 2 < distance:
        raise ModelError(f"{buckets} relative attention buckets cannot cover a distance of {distance}")
    scaled = config.flag("scale_decoder_outputs", config.flag("tie_word_embeddings", True))
    return EncoderDecoderSpec(
        encoder,
        replace(encoder, layer=layer, layers=config.size("num_decoder_layers", layers, maximum=4096)),
        config.size("vocab_size", 32128),
        config.size("n_positions", 512, maximum=MAX_RELATIVE_CONTEXT),
        MAX_RELATIVE_CONTEXT,
        buckets=buckets,
        max_distance=distance,
        logit_scale=width**-0.5 if scaled else 1.0,
    )


def bart_layer(config: Config, stack: str) -> StackLayerSpec:
    """A layer of BART's "encoder" or "decoder"."""

    def attention(name: str) -> BlockNames:
        return BlockNames(f"{name}_layer_norm", tuple(f"{name}.{part}_proj" for part in "qkv"), f"{name}.out_proj")

    width, heads = config.size("d_model", 1024), config.size(f"{stack}_attention_heads", 16, maximum=4096)
    if width % heads:
        raise ModelError(f"the {stack}, of width {width}, cannot have {heads} heads")
    return StackLayerSpec(
        attention("self_attn"),
        attention("encoder_attn") if stack == "decoder" else None,
        BlockNames("final_layer_norm", ("fc1",), "fc2"),
        width,
        Heads(heads, heads, width // heads),
        config.size(f"{stack}_ffn_dim", 4096),
        config.activation("activation_function", "gelu"),
        eps=1e-5,
        scale=(width // heads) ** -0.5,
        biased=("_proj", "fc1", "fc2"),
        post_norm=True,
    )


def bart(config: Config) -> EncoderDecoderSpec:
    def stack(name: str) -> StackSpec:
        layers = config.size(f"{name}_layers", 12, maximum=4096)
        return StackSpec(bart_layer(config, name), layers, "layers", "embed_positions", "layernorm_embedding")

    encoder, positions = stack("encoder"), config.size("max_position_embeddings", 1024, maximum=1 << 16)
    return EncoderDecoderSpec(
        encoder,
        stack("decoder"),
        config.size("vocab_size", 50265),
        positions,
        positions,
        position_offset=2,
        embedding_scale=encoder.layer.width**0.5 if config.flag("scale_embedding") else 1.0,
    )


FAMILIES: dict[str, Callable[[Config], EncoderDecoderSpec]] = {"t5": t5, "bart": bart}


def encoder_decoder_spec(config: Config) -> EncoderDecoderSpec | None:
    """None for any other model, such as BART's decoder alone."""
    family = FAMILIES.get(str(config.get("model_type")))
    return family(config) if family and config.flag("is_encoder_decoder", True) else None
