"""Gemma 4's towers for pictures and for sound. A checkpoint may have either, both or neither."""

from treadle_engine.models.config import Config
from treadle_engine.models.towers import Encoding, MediaTensors
from treadle_engine.models.towers.gemma4.audio import AudioTower
from treadle_engine.models.towers.gemma4.vision import VisionTower
from treadle_engine.weights.loader import WeightLoader
from treadle_types.errors import MediaError


class Gemma4Towers:
    added_layers = 0

    def __init__(self, loader: WeightLoader, config: Config, text_width: int) -> None:
        # Fine-tunes for text often keep the config and drop the towers' weights.
        sees, hears = (
            config.get(f"{kind}_config") is not None and f"model.embed_{kind}.embedding_projection.weight" in loader
            for kind in ("vision", "audio")
        )
        self.vision = VisionTower(loader, config, text_width) if sees else None
        self.audio = AudioTower(loader, config.section("audio_config"), text_width) if hears else None

    def largest(self) -> MediaTensors:
        tower = self.vision or self.audio
        return tower.largest() if tower else {}

    def __call__(self, tensors: MediaTensors) -> Encoding:
        kind, tower = ("audio", self.audio) if "mel" in tensors else ("vision", self.vision)
        if tower is None:
            raise MediaError(f"this checkpoint has no weights for its {kind} tower")
        return tower(tensors)
