"""The routes that are about every replica, and one answer from all of theirs."""

from collections.abc import Iterable, Sequence

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.types import Message

FOR_EVERY_REPLICA = ("/health", "/metrics", "/sleep", "/wake_up", "/is_sleeping")


def gathered(path: str, answers: Sequence[tuple[Message, bytes]]) -> tuple[Message, bytes]:
    """One healthy replica is health. Elsewhere, one refusal is a refusal, and one sleeper is sleep."""
    choose = min if path == "/health" else max
    head, body = choose(answers, key=lambda answer: (answer[0]["status"], b"true" in answer[1]))
    if path != "/metrics" or head["status"] != 200:
        return head, body
    headers = [(name, value) for name, value in head["headers"] if name != b"content-length"]
    return {**head, "headers": headers}, generate_latest(_ByReplica(answers))


class _ByReplica(Collector):
    def __init__(self, answers: Sequence[tuple[Message, bytes]]) -> None:
        self._answers = answers

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for head, body in self._answers:
            label = {"replica": dict(head["headers"])[b"x-treadle-replica"].decode()}
            for found in text_string_to_metric_families(body.decode()):
                family = families.setdefault(found.name, Metric(found.name, found.documentation, found.type))
                family.samples += [sample._replace(labels=sample.labels | label) for sample in found.samples]
        return families.values()
