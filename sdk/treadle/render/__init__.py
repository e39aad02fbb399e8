"""From a conversation to a model's prompt."""

from treadle.render.prompt import Prompt, PromptMedia
from treadle.render.renderer import Renderer

__all__ = ["Prompt", "PromptMedia", "Renderer"]
