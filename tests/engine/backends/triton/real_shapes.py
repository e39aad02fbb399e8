"""The head sizes and expert counts of published models, from their config.json."""

from treadle_engine.backends.base import Heads, Routing

HEADS = {
    "Gemma 4, full layers": Heads(32, 4, 512),
    "Gemma 3 1B": Heads(4, 1, 256),
    "Qwen2.5 7B": Heads(28, 4, 128),
    "GLM-4.5": Heads(96, 8, 128),
    "Phi-3 mini": Heads(32, 32, 96),
    "gpt-oss": Heads(64, 8, 64),
}
ENCODER_HEADS = {"MiniLM": Heads(12, 12, 32), "Whisper large": Heads(20, 20, 64), "Qwen2.5-VL": Heads(16, 16, 80)}
EXPERTS = {  # how many there are, how many a token gets, and how they are chosen
    "Mixtral": (8, 2, Routing()),
    "Qwen1.5-MoE": (60, 4, Routing(normalize=False)),
    "DeepSeek-V2": (160, 6, Routing(False, False, 8, 3)),
    "DeepSeek-V3": (256, 8, Routing(True, True, 8, 4)),
    "Qwen3-Next": (512, 10, Routing()),
}
