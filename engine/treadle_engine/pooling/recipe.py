"""How a checkpoint turns its tokens' states into a result: its sentence-transformers modules, or its classifier."""

from __future__ import annotations

import json
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types.errors import ModelError

if TYPE_CHECKING:
    from treadle_engine.backends.base import Activation

ENCODERS = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "mpnet", "modernbert")
REWARD_MODEL = "Qwen2ForProcessRewardModel"
CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification", REWARD_MODEL)  # how architectures' names end
# In the order in which their vectors are joined, by the flags that older checkpoints set.
MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
ACTIVATIONS: dict[str, Activation] = {
    "Identity": "none",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}


@dataclass(frozen=True, slots=True)
class Dense:
    """A linear layer. `folder` holds its weights, if they are a sentence-transformers module's."""

    name: str  # of its weights
    outputs: int
    activation: Activation = "none"
    bias: bool = True
    folder: str = ""


@dataclass(frozen=True, slots=True)
class LayerNorm:
    """A layer norm among the modules that follow the trunk."""

    folder: str
    name: str = "norm"  # of its weights
    eps: float = 1e-5
    bias: bool = True


@dataclass(frozen=True, slots=True)
class LogitScore:
    """A language model's score: the logit of one token, less that of another."""

    yes: int
    no: int | None
    folder: str = ""


Stage = Dense | LayerNorm | LogitScore


@dataclass(frozen=True, slots=True)
class TokenHead:
    """The layers that score one token's state for each label."""

    stages: tuple[Stage, ...]
    labels: tuple[str, ...]
    activation: str
    labels_words: bool = True  # false for a reward model, whose scores mean something only where a step ends


@dataclass(frozen=True, slots=True)
class Recipe:
    """How a model's inputs are prepared, and how its states are pooled and turned into vectors or scores."""

    modes: tuple[str, ...]
    stages: tuple[Stage, ...] = ()
    normalize: bool = False  # whether vectors have unit length
    include_prompt: bool = True
    dimensions: int | None = None
    labels: tuple[str, ...] = ()  # none for an embedding model
    label_activation: str = "sigmoid"  # "softmax" where the labels share one probability
    rank_activation: str = "sigmoid"
    padding: int | None = None  # a token that a decoder's classifier passes over at the end
    token_head: TokenHead | None = None
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    max_length: int | None = None
    lowercase: bool = False
    keep_end: bool = False  # whether truncation drops a text's start
    template: Mapping[str, Any] | None = None  # the chat template's variables, if inputs go through it
    structured_messages: bool = False  # whether a message's content is a list of parts


def is_pooling(checkpoint: Checkpoint) -> bool:
    """Whether a checkpoint is for embedding or scoring, supported or not, and so not for generating."""
    config, architecture = checkpoint.config, _architecture(checkpoint)
    kind = str(config.get("model_type"))
    if kind in ENCODERS or architecture.endswith(("ForMaskedLM", "T5EncoderModel", *CLASSIFIERS)):
        return True
    headless = architecture.lower() == f"{kind}model".replace("_", "").replace("-", "")
    if headless and not (config.get("is_encoder_decoder") or config.get("auto_map")):
        return True
    return (checkpoint.folder / "modules.json").is_file()


def read_recipe(checkpoint: Checkpoint) -> Recipe:
    modules = _modules(checkpoint)
    if modules and modules[0] != ("Transformer", ""):
        raise ModelError(f"the first module of {checkpoint.name} must be a Transformer in its top folder")
    if modules[1:]:
        recipe = _from_modules(checkpoint, modules[1:])
    else:
        recipe = _classifier(checkpoint) if _architecture(checkpoint).endswith(CLASSIFIERS) else Recipe(("mean",))

    transformer = _Settings(checkpoint, "sentence_bert_config.json")
    processing = transformer.section("processing_kwargs")
    unread = [key for key in ("query_length", "document_length", "query_expansion") if transformer.values.get(key)]
    unread += [f"processing_kwargs.{key}" for key in processing.values if key != "chat_template"]
    if unread:
        raise ModelError(f"{unread[0]:.100} in {transformer.where} is not supported")
    message = transformer.section("modality_config").section("message")
    tokenizer = _Settings(checkpoint, "tokenizer_config.json")
    model = _Settings(checkpoint, "config_sentence_transformers.json")
    listed = {"query": "", "document": "", **model.get("prompts", dict, {})}  # any model may be asked for these two
    prompts = {name: text or "" for name, text in listed.items()}
    default = model.get("default_prompt_name", str, None)
    if not all(isinstance(text, str) for text in prompts.values()) or default not in (None, *prompts):
        raise ModelError(f"the prompts of {checkpoint.name} must be texts, with default_prompt_name among them")
    config = _Settings(checkpoint, "config.json")
    activation = (
        model.get("activation_fn", str, None)
        or config.section("sentence_transformers").get("activation_fn", str, None)
        or config.get("sbert_ce_default_activation_function", str, "Sigmoid")
    )
    length = transformer.get("max_seq_length", int, None)
    return replace(
        recipe,
        dimensions=model.get("truncate_dim", int, None),
        rank_activation=_activation(activation),
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        max_length=length or int(tokenizer.get("model_max_length", float, 0)),
        lowercase=transformer.get("do_lower_case", bool, False),
        keep_end=tokenizer.get("truncation_side", str, "right") == "left",
        template=processing.section("chat_template").values if message.values else None,
        structured_messages=message.get("format", str, "flat") == "structured",
    )


class _Settings:
    """One of a checkpoint's JSON files, whose values are checked as they are read."""

    def __init__(self, checkpoint: Checkpoint, file: str) -> None:
        self.values, self.where = checkpoint.json(file), f"{file} of {checkpoint.name}"

    def section(self, key: str) -> _Settings:
        inner = copy(self)
        inner.values = self.get(key, dict, {})
        return inner

    def get(self, key: str, kind: type, *default: Any) -> Any:
        """A key that is absent or null takes the default, if there is one. Numbers are positive and finite."""
        value: Any = self.values.get(key)
        if value is None and default:
            return default[0]
        kinds = (int, float) if kind is float else (kind,)
        if type(value) not in kinds or (int in kinds and not 0 < value < float("inf")):
            expected = "a positive number" if int in kinds else f"a {kind.__name__}"
            raise ModelError(f"{key} in {self.where} must be {expected}, not {value!r:.60}")
        return value


def _architecture(checkpoint: Checkpoint) -> str:
    names = checkpoint.config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _modules(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """The kind and folder of each. A module of another package keeps its whole name, and so matches nothing."""
    try:
        listed = json.loads((checkpoint.folder / "modules.json").read_bytes())
        modules = [(module["type"], PurePosixPath(module["path"])) for module in listed]
        if any(path.is_absolute() or ".." in path.parts for _, path in modules):
            raise ValueError("a path leaves the checkpoint's folder")
        return [
            (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, "/".join(path.parts))
            for kind, path in modules
        ]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ModelError(f"cannot read modules.json of {checkpoint.name}: {error}") from error


def _from_modules(checkpoint: Checkpoint, modules: list[tuple[str, str]]) -> Recipe:
    def unsupported(feature: str) -> ModelError:
        return ModelError(f"{feature} of {checkpoint.name} is not supported")

    (first, folder), *rest = [module for module in modules if module[0] != "Dropout"] or modules
    if first == "LogitScore" and not rest:
        tokens = _Settings(checkpoint, f"{folder}/config.json").values
        score = LogitScore(tokens.get("true_token_id", -1), tokens.get("false_token_id"))
        return Recipe(("lasttoken",), (score,), labels=_labels({}, 1))
    if first != "Pooling":
        raise unsupported(f"the module {first:.100}")
    recipe = _pooling(_Settings(checkpoint, f"{folder}/config.json"))
    for kind, folder in rest:
        settings = _Settings(checkpoint, f"{folder}/config.json")
        if recipe.normalize or recipe.labels:
            raise unsupported(f"the module {kind:.100}, after the one that gives the result,")
        if settings.get("module_input_name", str, "sentence_embedding") != "sentence_embedding":
            raise unsupported(f"module_input_name in {folder}")
        if kind == "Normalize":
            recipe = replace(recipe, normalize=True)
        elif kind == "LayerNorm":
            recipe = replace(recipe, stages=(*recipe.stages, LayerNorm(folder)))
        elif kind == "Dense":
            if settings.get("use_residual", bool, False):
                raise unsupported(f"use_residual in {folder}")
            outputs, bias = settings.get("out_features", int), settings.get("bias", bool, True)
            activation = _activation(settings.get("activation_function", str, "Tanh"))
            recipe = replace(recipe, stages=(*recipe.stages, Dense("linear", outputs, activation, bias, folder)))
            if settings.get("module_output_name", str, "") == "scores":
                recipe = replace(recipe, labels=_labels({}, outputs), label_activation=_label_activation(outputs))
        else:
            raise unsupported(f"the module {kind:.100}")
    return recipe


def _pooling(settings: _Settings) -> Recipe:
    if not settings.values:
        raise ModelError(f"{settings.where} is missing")
    flagged = [mode for flag, mode in MODES.items() if settings.get(flag, bool, False)]
    named = settings.values.get("pooling_mode") or flagged or "mean"
    modes = tuple(named) if isinstance(named, list) else (named,)
    if not all(mode in MODES.values() for mode in modes):
        raise ModelError(f"pooling_mode in {settings.where} must be among {', '.join(MODES.values())}")
    return Recipe(modes, include_prompt=settings.get("include_prompt", bool, True))


def _classifier(checkpoint: Checkpoint) -> Recipe:
    config = _Settings(checkpoint, "config.json")
    names = config.get("id2label", dict, {})
    labels = _labels(names, len(names) or config.get("num_labels", int, 2))
    kind, count, problem = config.values.get("model_type"), len(labels), config.get("problem_type", str, "")
    recipe = Recipe(("cls",), labels=labels, label_activation=_label_activation(count, problem))
    head = TokenHead((Dense("score", count, bias=False),), labels, recipe.label_activation, labels_words=False)
    if _architecture(checkpoint) == REWARD_MODEL:
        stages = Dense("score.0", config.get("hidden_size", int), "relu"), Dense("score.2", count)
        return Recipe(("mean",), token_head=replace(head, stages=stages))
    first = _modernbert_head(config) if kind == "modernbert" else ()
    if _architecture(checkpoint).endswith("ForTokenClassification"):
        bias = config.get("token_classification_bias", bool, True)
        dense = Dense("classifier" if kind in ENCODERS else "score", count, bias=bias)
        return Recipe(("mean",), token_head=replace(head, stages=(*first, dense), labels_words=True))
    if kind not in ENCODERS:  # a causal model's score at a token is that of the text up to it
        padding = config.values.get("pad_token_id")
        return replace(recipe, modes=("lasttoken",), stages=head.stages, padding=padding, token_head=head)
    if kind == "modernbert":
        if (mode := config.get("classifier_pooling", str, "cls")) not in ("cls", "mean"):
            raise ModelError(f"classifier_pooling in {config.where} must be cls or mean, not {mode!r:.60}")
        return replace(recipe, modes=(mode,), stages=(*first, Dense("classifier", count)))
    if kind == "distilbert":
        stages = Dense("pre_classifier", config.get("dim", int, 768), "relu"), Dense("classifier", count)
    elif kind == "bert":
        stages = Dense("bert.pooler.dense", config.get("hidden_size", int, 768), "tanh"), Dense("classifier", count)
    else:
        width = config.get("hidden_size", int, 768)
        stages = Dense("classifier.dense", width, "tanh"), Dense("classifier.out_proj", count)
    return replace(recipe, stages=stages)


def _modernbert_head(config: _Settings) -> tuple[Stage, ...]:
    """What comes before its classifier, of texts or of tokens."""
    from treadle_engine.models.config import Config  # it loads torch

    checked = Config(config.values)
    activation, width = checked.activation("classifier_activation", "gelu"), checked.size("hidden_size", 768)
    norm = LayerNorm("", "head.norm", checked.number("norm_eps", 1e-5), checked.flag("norm_bias"))
    return Dense("head.dense", width, activation, checked.flag("classifier_bias")), norm


def _labels(names: Mapping[str, Any], count: int) -> tuple[str, ...]:
    if count > 1 << 20:
        raise ModelError(f"a classifier cannot have {count} labels")
    labels = tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))
    if len(set(labels)) == count:
        return labels
    return tuple(f"{label} ({index})" for index, label in enumerate(labels))  # or a dict of scores would lose some


def _activation(path: Any) -> Activation:
    name = str(path).rpartition(".")[2]
    if name not in ACTIVATIONS:
        raise ModelError(f"the activation {path!r:.100} is not supported; these are: {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def _label_activation(count: int, problem: str = "") -> str:
    if problem == "regression":
        return "none"
    return "sigmoid" if count == 1 or problem == "multi_label_classification" else "softmax"
