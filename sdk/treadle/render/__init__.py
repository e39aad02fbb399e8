"""Turns a conversation into a model's prompt.

`renderer` is the entry point. `turns` escapes the messages (`escaping`) into a `draft`, `writer` runs the chat template
(`templates`) with any `repairs` that it needs, and `media` expands the placeholders of pictures and audio.
"""

from treadle.render.prompt import Prompt, PromptMedia
from treadle.render.renderer import Renderer

__all__ = ["Prompt", "PromptMedia", "Renderer"]
