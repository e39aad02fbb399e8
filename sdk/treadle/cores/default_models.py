"""The models that are used when the caller names none."""

EXTRACTION_MODEL = "ibm-granite/granite-3.3-2b-instruct"
TEXT_MODEL = "HuggingFaceTB/SmolLM3-3B"  # for `treadle chat`
PICTURE_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
VIDEO_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SPEECH_MODEL = "openai/whisper-base"


def default_quantization(device: str = "auto") -> str | None:
    """Return the quantization for a default model: int8 on a CPU, and otherwise none."""
    if device == "auto":
        from treadle_engine import describe_platform  # loads the extension

        device = str(describe_platform()["device"])
    return "int8" if device.startswith("cpu") else None
