"""`treadle bench`: a model's speed, beside the share of this machine's limits that it uses."""

import json
from argparse import Namespace
from contextlib import closing
from dataclasses import asdict
from typing import Any, cast

from treadle.cli.console import notice
from treadle.cores import open_core
from treadle.cores.chat.local import ChatCore
from treadle.flags.arguments import BENCH_MODEL
from treadle.flags.errors import UsageError
from treadle.flags.loading import load_options
from treadle_engine import Engine, measure_limits, measure_speeds

LABELS = {"decode": "decode, one stream", "prefill": "prefill", "batch": "decode, 16 streams"}


def run(args: Namespace) -> int:
    if "base_url" in args:
        raise UsageError("bench measures this machine, and takes no --base-url")
    name = BENCH_MODEL if args.model is None else args.model
    options = load_options(args, default_model=args.model is None)
    if not options.get("draft_model"):  # answers to random prompts loop, and lookup would guess them
        options.setdefault("speculation", "off")
    with closing(cast(ChatCore, open_core(name, **options))) as core:
        if core.info.kind != "chat":
            raise UsageError(f"bench measures chat models, and {name} is a {core.info.kind} model")
        notice(f"measuring {name}; other work on this machine lowers the figures")
        report = {"model": name, **_measure(core.engine)}
    print(json.dumps(report) if args.json else _table(report))
    return 0


def _measure(engine: Engine) -> dict[str, Any]:
    model, speeds = engine.model, measure_speeds(engine)
    weight_format = model.quantization or model.dtype
    report: dict[str, Any] = {
        "weights": weight_format,
        "backend": model.backend.name,
        "tokens_per_second": asdict(speeds),
    }
    if model.backend.name == "native":  # the limits are measured by its kernels
        limits, weights = measure_limits(weight_format), model.weights
        report["limits"] = {"bytes_per_second": limits.read, "operations_per_second": limits.multiply}
        report["share_of_limit"] = {
            "decode": speeds.decode * weights.bytes_per_token / limits.read,
            "prefill": speeds.prefill * 2 * weights.count_per_prompt_token / limits.multiply,
            "batch": speeds.batch * 2 * weights.count_per_token / limits.multiply,
        }
    return report


def _table(report: dict[str, Any]) -> str:
    lines = [f"{report['model']}, {report['weights']}, {report['backend']} backend"]
    for work, speed in report["tokens_per_second"].items():
        line = f"{LABELS[work]:20}{speed:10,.1f} tokens/s"
        if limits := report.get("limits"):
            reading = f"{limits['bytes_per_second'] / 1e9:,.0f} GB/s read from memory"
            multiplying = f"{limits['operations_per_second'] / 1e9:,.0f} GOP/s"
            line += f"{report['share_of_limit'][work]:7.0%} of {reading if work == 'decode' else multiplying}"
        lines.append(line)
    return "\n".join(lines)
