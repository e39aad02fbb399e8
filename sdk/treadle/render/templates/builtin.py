"""The chat formats of models whose checkpoints have no template, in Jinja."""

GROK_2 = r"""
{%- set speakers = {"system": "System", "user": "Human", "assistant": "Assistant"} %}
{%- for message in messages %}
    {%- if message.role not in speakers %}{{ raise_exception("Grok-2 has no role " + message.role) }}{% endif %}
    {%- set text = message.content if message.role == "assistant" else message.content | trim %}
    {{- speakers[message.role] + ": " + text + "<|separator|>\n\n" }}
{%- endfor %}
{%- if add_generation_prompt %}Assistant:{% endif %}"""

# LLaVA 1.5 was trained in this format. Its first GGUF files have no chat template.
VICUNA = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '' if message.role == 'system' else message.role | upper ~ ': ' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else image_token ~ '\\n' }}"
    "{% endfor %}{% endif %}"
    "{{ eos_token if message.role == 'assistant' else ' ' }}"
    "{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"
)
