"""`treadle bench`: a model's speed, beside the share of this machine's limits that it uses."""

import json
from argparse import Namespace
from contextlib import closing
from dataclasses import asdict
from operator import attrgetter
from typing import Any, cast

from treadle.cli.console import notice
from treadle.cores import open_core
from treadle.cores.chat.local import ChatCore
from treadle.flags.arguments import BENCH_MODEL
from treadle.flags.errors import UsageError
from treadle.flags.loading import load_options
from treadle_engine import Engine, OpTime, measure_limits, measure_ops, measure_speeds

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
        model = core.engine.model
        report = {"model": name, "weights": model.quantization or model.dtype, "backend": model.backend.name}
        report |= _measure_layers(core.engine) if args.layers else _measure(core.engine)
    if args.json:
        print(json.dumps(report))
    else:
        print(f"{name}, {report['weights']}, {report['backend']} backend")
        print(_layers_table(report) if args.layers else _table(report))
    return 0


def _measure(engine: Engine) -> dict[str, Any]:
    """Tokens a second for each kind of step, and on a CPU their share of the machine's limits."""
    model, speeds = engine.model, measure_speeds(engine)
    report: dict[str, Any] = {"tokens_per_second": asdict(speeds)}
    if model.backend.name == "native":  # the limits are measured by its kernels
        limits, weights = measure_limits(model.weights.count_by_number), model.weights
        report["limits"] = {"bytes_per_second": limits.read, "operations_per_second": limits.multiply}
        report["share_of_limit"] = {
            "decode": speeds.decode * weights.bytes_per_token / limits.read,
            "prefill": speeds.prefill * 2 * weights.count_per_prompt_token / limits.multiply,
            "batch": speeds.batch * 2 * weights.count_per_token / limits.multiply,
        }
    return report


def _table(report: dict[str, Any]) -> str:
    lines = []
    for work, speed in report["tokens_per_second"].items():
        line = f"{LABELS[work]:20}{speed:10,.1f} tokens/s"
        if limits := report.get("limits"):
            reading = f"{limits['bytes_per_second'] / 1e9:,.0f} GB/s read from memory"
            multiplying = f"{limits['operations_per_second'] / 1e9:,.0f} GOP/s"
            line += f"{report['share_of_limit'][work]:7.0%} of {reading if work == 'decode' else multiplying}"
        lines.append(line)
    return "\n".join(lines)


def _measure_layers(engine: Engine) -> dict[str, Any]:
    def total(ops: list[OpTime]) -> dict[str, float | None]:
        seconds = sum(op.seconds for op in ops)
        return {"seconds": seconds, "share_of_limit": sum(op.min_seconds for op in ops) / seconds or None}

    def totals_by(field: str, ops: list[OpTime]) -> dict[str, Any]:
        key = attrgetter(field)
        return {name: total([op for op in ops if key(op) == name]) for name in dict.fromkeys(map(key, ops))}

    return {
        step: {**total(ops), "ops": totals_by("kind", ops), "layers": totals_by("layer", ops)}
        for step, ops in measure_ops(engine).items()
    }


def _layers_table(report: dict[str, Any]) -> str:
    steps = report["prefill"], report["decode"]

    def line(label: str, *totals: dict[str, Any]) -> str:
        for total, step in zip(totals, steps, strict=True):
            of_limit = f"{total['share_of_limit']:.0%}" if total["share_of_limit"] else "-"
            label = f"{label:26}{1000 * total['seconds']:14,.3f}{total['seconds'] / step['seconds']:9.1%}{of_limit:>10}"
        return label

    columns = "".join(f"{step + ', ms':>14}{'of step':>9}{'of limit':>10}" for step in ("prefill", "decode"))
    lines = []
    for title, part in (("op", "ops"), ("layer", "layers")):
        lines += ["", f"{title:26}{columns}"]
        lines += [line(name, *(step[part][name] for step in steps)) for name in steps[0][part]]
    return "\n".join([*lines, "", line("whole step", *steps)])
