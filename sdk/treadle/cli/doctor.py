"""`treadle doctor`: what was found on this machine, and what was chosen."""

import json
import platform
from argparse import Namespace
from importlib import metadata

from treadle.cli.arguments import PICTURE_MODEL, TEXT_MODEL
from treadle_types.paths import cache_folder


def installed(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def run(args: Namespace) -> int:
    from treadle_engine.backends.select import describe  # not for --version, which also comes here

    found = {
        **describe(),
        "cache": str(cache_folder()),
        "picture_model": PICTURE_MODEL,
        "text_model": TEXT_MODEL,
        "platform": platform.platform(),
        "python": platform.python_version(),
        **{package: installed(package) for package in ("treadle", "torch", "transformers", "llguidance", "xgrammar")},
    }
    if args.json:
        print(json.dumps(found))
        return 0
    for name, value in found.items():
        print(f"{name.replace('_', ' '):15}{', '.join(value) if isinstance(value, list | tuple) else value}")
    return 0
