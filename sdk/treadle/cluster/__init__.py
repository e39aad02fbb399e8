"""Treadle on Ray: stages for Ray Data, and the server as an application of Ray Serve. These need the `ray` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["application", "extract", "transcribe"]

if TYPE_CHECKING:
    from treadle.cluster.serving import application
    from treadle.cluster.stages import extract, transcribe
else:
    # Imported on first use: Ray reads its environment as it is imported, and `connection` sets that first.
    _MODULES = {"application": "serving", "extract": "stages", "transcribe": "stages"}

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import_module(f"{__name__}.connection").require_ray(f"{__name__}.{name}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
