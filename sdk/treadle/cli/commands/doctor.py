"""`treadle doctor`: what was found on this machine, what was chosen, why a GPU is not used, and its self-check."""

import json
import platform
from argparse import Namespace
from dataclasses import asdict

from treadle.cores.default_models import EXTRACTION_MODEL, PICTURE_MODEL, TEXT_MODEL
from treadle.flags.loading import load_options
from treadle_types.errors import ModelError
from treadle_types.system.packages import installed_version
from treadle_types.system.paths import cache_folder

PACKAGES = ("treadle", "torch", "triton", "transformers", "llguidance", "xgrammar")


def run(args: Namespace) -> int:
    """Prints the report. The status is 1 if the self-check was asked for and failed."""
    import treadle_engine as engine

    given = load_options(args)
    options, facts, problems = engine.EngineOptions(**given), engine.gather_device_facts(), []
    try:
        chosen = engine.choose_platform(options.backend, options.device)
    except ModelError as error:  # a card that torch counts and then cannot open
        if args.check:
            raise
        chosen = engine.choose_platform(device="cpu")
        problems = [f"{error.__cause__ or error}".strip().partition("\n")[0]]
    if problems or chosen.device != "cpu" or options.device == options.backend == "auto":
        problems += engine.device_problems(facts, chosen)
    report = {
        **engine.describe_platform(chosen),
        **{name: getattr(facts, name) for name in ("driver", "cuda", "rocm") if getattr(facts, name)},
        "cache": str(cache_folder()),
        "extraction_model": EXTRACTION_MODEL,
        "picture_model": PICTURE_MODEL,
        "text_model": TEXT_MODEL,
        "platform": platform.platform(),
        "python": platform.python_version(),
        **{package: installed_version(package) for package in PACKAGES},
    }
    verdict = engine.check_device(options, args.model) if args.check else None
    checked = {"model": args.model, **given}
    if args.json:
        check = {"check": {"passed": verdict.passed, "options": checked, **asdict(verdict)}} if verdict else {}
        print(json.dumps(report | {"problems": problems} | check))
    else:
        lines = [*report.items(), *(("problem", problem) for problem in problems)]
        if verdict:
            lines += [("checked", f"{name}={value}") for name, value in checked.items() if value]
            lines.append(("cases", "each with its error as a share of its tolerance"))
            lines += [(f"{'ok' if e <= 1 else 'WRONG'} {e:.2g}", case) for case, e in verdict.errors.items()]
            lines.append(("self-check", "passed" if verdict.passed else f"failed: {verdict.reason}"))
        for name, value in lines:
            print(f"{name.replace('_', ' '):14} {', '.join(value) if isinstance(value, list | tuple) else value}")
    return 1 if verdict and not verdict.passed else 0
