"""Mistral's models that have no Jinja template. Their tokenizer file decides the prompt, through mistral-common."""

from pathlib import Path

from treadle.render.templates.jinja import JinjaTemplate, one_line
from treadle_types.errors import ModelError


def tokenizer_file(folder: Path) -> Path | None:
    return next((file for name in ("tekken.json", "tokenizer.model.v*") for file in sorted(folder.glob(name))), None)


def template(file: Path) -> JinjaTemplate:
    try:
        from mistral_common.integrations.chat_templates.chat_templates import convert_tokenizer_to_chat_template
    except ImportError as error:
        raise ModelError("this model's prompts need mistral-common: pip install 'treadle[mistral]'") from error
    try:
        # The file does not say whether the model thinks in plain text, and the library would guess that it does.
        source = convert_tokenizer_to_chat_template(
            file, use_special_token_variables=False, plain_thinking_support=False
        )
    except Exception as error:  # its errors have no common base
        raise ModelError(f"mistral-common cannot read {file.name}: {one_line(error)}") from error
    return JinjaTemplate(source, {})
