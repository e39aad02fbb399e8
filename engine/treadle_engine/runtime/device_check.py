"""Runs a device's self-check in a child process before a model first uses it, and falls back if it fails."""

import json
import logging
import os
import pickle
import signal
from contextlib import suppress
from dataclasses import replace

from treadle_engine.backends.select import choose_platform
from treadle_engine.options import EngineOptions
from treadle_engine.platforms import Platform
from treadle_engine.runtime import faults
from treadle_engine.runtime.verdicts import CheckJob, SelfCheckResult, read_verdict, verdict_file, write_verdict
from treadle_engine.weights.checkpoint import Checkpoint
from treadle_types import errors
from treadle_types.errors import ModelError
from treadle_types.system.children import Child
from treadle_types.system.settings import setting

CASE_SECONDS = 180.0  # the default limit for one case, which includes compiling its kernels
START_SECONDS = 300.0  # the least limit for importing torch, opening the device and reading the model

log = logging.getLogger("treadle")


def checked_options(checkpoint: Checkpoint, options: EngineOptions, generates: bool = False) -> EngineOptions:
    """The options with which to load a model: those given, if their device passes its self-check.

    Otherwise `device="auto"` gets the reference backend or the CPU, with a notice, and a named device raises
    `ModelError`. A model that `generates` may run through transformers, and then needs none of our kernels.
    """
    platform = choose_platform(options.backend, options.device)
    if platform.device == "cpu" and platform.backend != "triton":
        return options
    faults.check_usable()
    if options.backend != "reference" and os.environ.get("TREADLE_SELF_CHECK") != "0":
        kernels = platform.backend == "triton" and not options.fallback and (not generates or _has_family(checkpoint))
        for card, job in _jobs(platform, CheckJob(options, checkpoint, kernels)):
            if not (verdict := _cached_check(card, job)).passed:
                options = _fall_back(card, verdict, checkpoint, options)
                break
    if options.device != "cpu":
        faults.watch(platform)
    return options


def check_device(options: EngineOptions, model: str | None = None) -> SelfCheckResult:
    """Runs every case now, for a model or else a standard set, on any device. The verdict replaces the cached one."""
    platform = choose_platform(options.backend, options.device)
    checkpoint = None if model is None else Checkpoint.open(model, revision=options.revision)
    return _check(platform, CheckJob(options, checkpoint, platform.backend != "reference"), stop_at_failure=False)


def _has_family(checkpoint: Checkpoint) -> bool:
    """Whether our own decoder generates with this checkpoint, and not transformers' module."""
    from treadle_engine.models.config import Config, Unsupported
    from treadle_engine.models.encoder_decoder.families import encoder_decoder_spec
    from treadle_engine.models.families import decoder_spec

    try:
        if not encoder_decoder_spec(config := Config(checkpoint.config)):
            decoder_spec(config)
    except Unsupported:
        return False
    return True


def _jobs(platform: Platform, job: CheckJob) -> list[tuple[Platform, CheckJob]]:
    """The model and its draft model, and for a split model each other kind of card that it gets on this machine."""
    from treadle_engine.models.eagle.spec import find_eagle_head

    jobs, options = [(platform, job)], job.options
    if job.kernels and options.draft_model is not None and not find_eagle_head(options):  # a head cannot run alone
        unsplit = replace(options, tensor_parallel=1, pipeline_parallel=1, expert_parallel=False, placement="local")
        jobs.append((platform, CheckJob(unsplit, Checkpoint.open(options.draft_model))))
    kind, _, first = platform.device.partition(":")
    ranks = options.tensor_parallel * options.pipeline_parallel
    if first and ranks > 1 and options.placement == "local":
        for index in range(int(first) + 1, min(int(first) + ranks, platform.runtime.device_count())):
            card = choose_platform(options.backend, f"{kind}:{index}")
            if all(card.card != other.card for other, _ in jobs):
                jobs.append((card, job._replace(kernels=job.kernels and card.backend == "triton")))
    return jobs


def _fall_back(
    platform: Platform, verdict: SelfCheckResult, checkpoint: Checkpoint, options: EngineOptions
) -> EngineOptions:
    failure = f"{_name(platform)} failed its self-check: {verdict.reason}"
    advice = f"`treadle doctor --check -m {checkpoint.name}`, with the same options, checks again and prints a report"
    if options.device != "auto":
        raise ModelError(f"{failure}. Set backend='reference' or device='cpu'; {advice}")
    if verdict.torch_works and platform.device != "cpu" and verdict.outcome != "out of memory":
        log.warning("%s. It runs the slow reference backend in place of Triton; %s", failure, advice)
        return replace(options, backend="reference")
    log.warning("%s. The CPU's own kernels run the model in its place; %s", failure, advice)
    return replace(options, backend="auto", device="cpu")


def _cached_check(platform: Platform, job: CheckJob) -> SelfCheckResult:
    if verdict := read_verdict(verdict_file(platform, job)):
        return verdict
    log.warning("checking %s against the reference, before its first use with this model", _name(platform))
    return _check(platform, job, stop_at_failure=True)


def _check(platform: Platform, job: CheckJob, stop_at_failure: bool) -> SelfCheckResult:
    file = verdict_file(platform, job)  # this also downloads the weights, which has no time limit
    if platform.device != "cpu":  # the child's current device may be another
        job = job._replace(options=replace(job.options, device=platform.device))
    child = Child("treadle_engine.selfcheck.child")
    try:
        with suppress(BrokenPipeError):
            assert child.process.stdin
            child.process.stdin.write(pickle.dumps(job))
            child.process.stdin.flush()
        verdict = _read_messages(child, stop_at_failure)
    finally:
        child.stop()
    write_verdict(file, verdict)
    return verdict


def _read_messages(child: Child, stop_at_failure: bool) -> SelfCheckResult:
    """Builds the verdict from the child's messages, which `selfcheck/child.py` lists."""
    assert child.process.stdout
    case_seconds = setting("TREADLE_SELF_CHECK_SECONDS", CASE_SECONDS)
    verdict, case = SelfCheckResult(), ""
    while verdict.passed or not stop_at_failure:
        seconds, where = (case_seconds, case) if case else (max(case_seconds, START_SECONDS), "preparing the cases")
        with child.killed_after(seconds) as timed_out:
            line = child.process.stdout.readline()
            status = 0 if line.endswith(b"\n") else child.process.wait()
        match json.loads(line) if line.endswith(b"\n") else None:
            case ["begin", name]:
                case = name
            case ["torch works"]:
                verdict.torch_works, case = True, ""
            case ["error", name, error]:
                verdict.errors[name], case = max(error, verdict.errors.get(name, 0)), ""
                if error > 1:
                    verdict.fail("wrong", f"{where} is wrong, by {error:.3g} times its tolerance")
            case ["failed", outcome, cause]:
                verdict.fail(outcome, cause if outcome == "no compiler" else f"{where} failed with {cause}")
                break
            case ["refused", kind, message]:  # the model or an option is at fault, and not the device
                raise getattr(errors, kind, ModelError)(message)
            case ["done"]:
                break
            case _ if timed_out.is_set():
                verdict.fail("timed out", f"{where} did not end within {seconds:g} seconds")
                break
            case _:
                ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                verdict.fail("crashed", f"{where} crashed ({ending})")
                break
    return verdict


def _name(platform: Platform) -> str:
    if platform.interpreted:
        return "Triton's interpreter"
    return f"{platform.device} ({platform.card})" if platform.card else platform.device
