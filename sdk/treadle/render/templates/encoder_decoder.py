"""The chat template of an encoder-decoder that has none: its encoder reads the messages as plain paragraphs."""

from treadle.render.templates.jinja import JinjaTemplate
from treadle_engine import Tokenizer

SOURCE = (
    "{% if not add_generation_prompt %}"
    "{{ raise_exception('continue_final_message does not apply to an encoder-decoder') }}"
    "{% endif %}"
    "{{ before }}{% for message in messages %}"
    "{{ message.content }}{{ '' if loop.last else '\\n\\n' }}"
    "{% endfor %}{{ after }}"
)


def template(tokenizer: Tokenizer) -> JinjaTemplate:
    encoding = tokenizer.raw.encode("a")
    first = encoding.special_tokens_mask.index(0)
    added = [token * special for token, special in zip(encoding.tokens, encoding.special_tokens_mask, strict=True)]
    return JinjaTemplate(SOURCE, {"before": "".join(added[:first]), "after": "".join(added[first:])})
