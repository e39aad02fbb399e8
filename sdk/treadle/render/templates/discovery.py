"""Finds a checkpoint's chat templates."""

import io
import json
import os
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from treadle.render.templates.jinja import JinjaTemplate, Template
from treadle_engine import Checkpoint, Tokenizer
from treadle_types.errors import ModelError


def find_templates(checkpoint: Checkpoint, tokenizer: Tokenizer, override: str | Path | None) -> list[Template]:
    """Returns the template for plain chat, followed by the one for tools if it differs. Raises `ModelError`."""
    if override is not None:
        sources = [resolve_template_source(checkpoint, override)]
    elif not (named := _named_sources(checkpoint)):
        return [_without_jinja(checkpoint, tokenizer)]
    elif "default" in named:
        sources = [named[name] for name in ("default", "tool_use") if name in named]
    else:
        raise ModelError(f"{checkpoint.name} has no default chat template; choose chat_template from {sorted(named)}")
    return [JinjaTemplate(source, _special_tokens(checkpoint)) for source in sources]


def resolve_template_source(checkpoint: Checkpoint, choice: str | PurePath) -> str:
    """Returns the Jinja source for `choice`, which is source, a file, or the name of a checkpoint's template."""
    if isinstance(choice, str) and _is_jinja(choice):
        return choice
    with suppress(ValueError):  # a NUL in the name
        if os.path.exists(file := os.path.expanduser(choice)):  # noqa: PTH110, PTH111 (Path raises for a long string)
            return _read_template_file(Path(file))
    if str(choice) not in (named := _named_sources(checkpoint)):
        raise ModelError(
            f"chat_template {str(choice)!r:.80} is not Jinja, a file, or one of the model's: {sorted(named)}"
        )
    return named[str(choice)]


def _named_sources(checkpoint: Checkpoint) -> dict[str, str]:
    files = {file.stem: file for file in checkpoint.folder.glob("additional_chat_templates/*.jinja")}
    if (default := checkpoint.folder / "chat_template.jinja").is_file():
        files["default"] = default
    named = {name: _read(file) for name, file in files.items()}
    if "default" in named:
        return named
    for file in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        if found := checkpoint.json(file).get("chat_template"):
            return _by_name(found, f"{file} of {checkpoint.name}") | named
    return named


def _by_name(found: Any, where: str) -> dict[str, str]:
    if isinstance(found, str):
        return {"default": found}
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {str(entry.get("name")): entry.get("template") for entry in found}
    if not isinstance(found, dict) or not all(isinstance(source, str) for source in found.values()):
        raise ModelError(f"chat_template in {where} is neither a template nor a list of named ones")
    return found


def _read_template_file(file: Path) -> str:
    text = _read(file)
    with suppress(ValueError, RecursionError):  # a checkpoint's JSON file holds Jinja, and so would pass for it
        if isinstance(settings := json.loads(text), dict):
            text = settings.get("chat_template", "")
            if not isinstance(text, str):
                raise ModelError(f"{file} does not hold just one chat template; put the one to use in a file by itself")
    if not _is_jinja(text):
        raise ModelError(f"{file} holds no chat template in Jinja")
    return text


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read(file: Path) -> str:
    try:
        data = file.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        raise ModelError(f"cannot read the chat template {file}: {error.strerror}") from error
    except UnicodeError as error:
        raise ModelError(f"cannot read the chat template {file}: it is not text in UTF-8") from error


def _special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """`bos_token` and its like, which templates read as variables."""
    entries = checkpoint.json("special_tokens_map.json") | checkpoint.json("tokenizer_config.json")
    if isinstance(extra := entries.get("extra_special_tokens"), dict):
        entries |= extra
    texts = {name: entry.get("content") if isinstance(entry, dict) else entry for name, entry in entries.items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def _without_jinja(checkpoint: Checkpoint, tokenizer: Tokenizer) -> Template:
    from treadle.render.templates import builtin, deepseek, encoder_decoder, harmony, mistral

    model_type = checkpoint.config.get("model_type")
    if model_type == "deepseek_v32":
        return deepseek.DeepSeekV32Template()
    if model_type == "deepseek_v4":
        return deepseek.DeepSeekV4Template()
    if model_type == "gpt_oss":
        return harmony.HarmonyTemplate(tokenizer)
    if model_type == "llava" and checkpoint.gguf:
        image_token = checkpoint.json("processor_config.json")["image_token"]
        return JinjaTemplate(builtin.VICUNA, {"image_token": image_token, **_special_tokens(checkpoint)})
    if checkpoint.config.get("is_encoder_decoder"):
        return encoder_decoder.template(tokenizer)
    if (checkpoint.folder / "tokenizer.tok.json").is_file():  # Grok-2's own format
        return JinjaTemplate(builtin.GROK_2, {})
    if file := mistral.tokenizer_file(checkpoint.folder):
        return mistral.template(file)
    raise ModelError(f"{checkpoint.name} has no chat template; use generate(), an instruct model, or chat_template=")
