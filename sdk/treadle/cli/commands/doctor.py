"""`treadle doctor`: what was found on this machine, what was chosen, and why a GPU is not used."""

import json
import platform
from argparse import Namespace

from treadle.cores.default_models import EXTRACTION_MODEL, PICTURE_MODEL, TEXT_MODEL
from treadle_types.errors import ModelError
from treadle_types.system.packages import installed_version
from treadle_types.system.paths import cache_folder

PACKAGES = ("treadle", "torch", "triton", "transformers", "llguidance", "xgrammar")


def run(args: Namespace) -> int:
    from treadle_engine import choose_platform, describe_platform, device_problems, gather_device_facts

    facts, problems = gather_device_facts(), []
    try:
        chosen = choose_platform()
    except ModelError as error:  # a card that torch counts and then cannot open
        chosen, problems = choose_platform(device="cpu"), [f"{error.__cause__ or error}".strip().partition("\n")[0]]
    problems += device_problems(facts, chosen)
    report = {
        **describe_platform(chosen),
        **{name: getattr(facts, name) for name in ("driver", "cuda", "rocm") if getattr(facts, name)},
        "cache": str(cache_folder()),
        "extraction_model": EXTRACTION_MODEL,
        "picture_model": PICTURE_MODEL,
        "text_model": TEXT_MODEL,
        "platform": platform.platform(),
        "python": platform.python_version(),
        **{package: installed_version(package) for package in PACKAGES},
    }
    if args.json:
        print(json.dumps(report | {"problems": problems}))
        return 0
    for name, value in [*report.items(), *(("problem", problem) for problem in problems)]:
        print(f"{name.replace('_', ' '):15}{', '.join(value) if isinstance(value, list | tuple) else value}")
    return 0
