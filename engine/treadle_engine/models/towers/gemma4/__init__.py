"""Gemma 4's towers for pictures and for sound. A checkpoint may have either, both or neither."""

from treadle_engine.models.config import Config
from treadle_engine.models.towers import Encoding, MediaTensors
from treadle_engine.models.towers.gemma4.audio import AudioTower
from treadle_engine.models.towers.gemma4.unified import PixelEmbedder, SampleEmbedder
from treadle_engine.models.towers.gemma4.vision import VisionTower
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import MediaError


class Gemma4Towers:
    added_layers = 0

    def __init__(self, loader: WeightLoader, config: Config, text_width: int) -> None:
        is_unified = config.get("model_type") == "gemma4_unified"
        self.vision: PixelEmbedder | VisionTower | None = None
        self.audio: SampleEmbedder | AudioTower | None = None
        if _has_tower(loader, config, "vision"):
            self.vision = (PixelEmbedder if is_unified else VisionTower)(loader, config, text_width)
        if _has_tower(loader, config, "audio"):
            audio = config.section("audio_config")
            self.audio = (SampleEmbedder if is_unified else AudioTower)(loader, audio, text_width)

    def largest(self) -> MediaTensors:
        tower = self.vision or self.audio
        return tower.largest() if tower else {}

    def __call__(self, tensors: MediaTensors) -> Encoding:
        kind, tower = ("vision", self.vision) if "pixels" in tensors else ("audio", self.audio)
        if tower is None:
            raise MediaError(f"this checkpoint has no weights for its {kind} tower")
        return tower(tensors)


def _has_tower(loader: WeightLoader, config: Config, kind: str) -> bool:
    """A fine-tune for text may keep a tower's config and drop its weights."""
    names = (f"model.embed_{kind}{inner}.embedding_projection.weight" for inner in ("", ".multimodal_embedder"))
    return config.get(f"{kind}_config") is not None and any(name in loader for name in names)
