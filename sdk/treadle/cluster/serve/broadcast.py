"""The routes that go to every replica, and how their responses are merged."""

from collections.abc import Iterable, Sequence

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.types import Message

BROADCAST_ROUTES = ("/health", "/metrics", "/sleep", "/wake_up", "/is_sleeping")


def merge_responses(path: str, responses: Sequence[tuple[Message, bytes]]) -> tuple[Message, bytes]:
    """Merge the replicas' responses, each a start message and a body.

    `/health` succeeds if any replica's does. Other routes fail if any fails, and report sleep if any replica sleeps.
    """
    choose = min if path == "/health" else max
    head, body = choose(responses, key=lambda response: (response[0]["status"], b"true" in response[1]))
    if path != "/metrics" or head["status"] != 200:
        return head, body
    headers = [(name, value) for name, value in head["headers"] if name != b"content-length"]
    return {**head, "headers": headers}, generate_latest(_ByReplica(responses))


class _ByReplica(Collector):
    """The metrics of all replicas, with a `replica` label on each sample."""

    def __init__(self, responses: Sequence[tuple[Message, bytes]]) -> None:
        self._responses = responses

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for head, body in self._responses:
            label = {"replica": dict(head["headers"])[b"x-treadle-replica"].decode()}
            for found in text_string_to_metric_families(body.decode()):
                family = families.setdefault(found.name, Metric(found.name, found.documentation, found.type))
                family.samples += [sample._replace(labels=sample.labels | label) for sample in found.samples]
        return families.values()
