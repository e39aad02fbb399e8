"""The Prometheus series. Labels hold only what the operator named, never what a client sent."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from treadle.server.registry.served_model import ServedModel

Outcomes = Literal["requests", "parser", "grammar"]

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)

# A series, the field of the engine's statistics that it shows, and its help.
_GAUGES = (
    ("requests_running", "sequences_running", "Sequences that are being computed."),
    ("requests_waiting", "sequences_waiting", "Sequences in the queue."),
    ("kv_cache_pages", "pages", "Pages in the KV cache."),
    ("kv_cache_cached_pages", "pages_cached", "Idle pages that the prefix cache keeps."),
    ("encoder_cache_bytes", "encoder_cache_bytes", "Size of the cached media embeddings."),
)
_TOTALS = (
    ("forward_passes", "forward_passes", "Steps of the model."),
    ("forced_tokens", "forced_tokens", "Tokens that a grammar gave, with no sampling."),
    ("encoded_items", "encoded_items", "Media items that missed the encoder cache."),
    ("encoder_cache_hits", "reused_items", "Media items whose embeddings were cached."),
    ("started_requests", "started_requests", "Requests that have left the queue."),
    ("queued_seconds", "queued_seconds", "The time that those spent in it."),
    ("drafted_tokens", "drafted_tokens", "Tokens guessed ahead."),
    ("accepted_tokens", "accepted_tokens", "Those guesses that were right."),
    ("preemptions", "preemptions", "Sequences that lost their pages to others."),
)


class Metrics:
    """All the series of one server."""

    def __init__(self, entries: Collection[ServedModel]) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(_ModelStateCollector(entries))
        self.http = self.counter("http_requests", "HTTP requests.", "route", "method", "status")
        self.errors = self.counter("errors", "Errors that clients were sent, within streams too.", "code")
        self.loads = self.counter("model_loads", "Times that the model was loaded.", "model")
        self.outcomes: dict[Outcomes, Counter] = {
            "requests": self.counter("requests", "Requests to the model, by how they ended.", "model", "outcome"),
            "parser": self.counter("parser_outcomes", "Replies that could call tools.", "model", "outcome"),
            "grammar": self.counter("grammar_outcomes", "Replies under a grammar.", "model", "outcome"),
        }
        self.first_token = self.histogram("time_to_first_token", "From a request to its first token, queue included.")
        self.between_tokens = self.histogram("time_between_tokens", "Between the steps that gave a request tokens.")
        self.duration = self.histogram("request_duration", "From a request to its end.")
        self.prompt_tokens = self.counter("prompt_tokens", "Prompt tokens.", "model")
        self.cached_tokens = self.counter("cached_tokens", "Prompt tokens that hit the prefix cache.", "model")
        self.completion_tokens = self.counter("completion_tokens", "Generated tokens.", "model")
        self._models = {entry.name: ModelMetrics(self, entry.name) for entry in entries}

    def of(self, model: str) -> ModelMetrics:
        return self._models[model]

    def counter(self, name: str, help_text: str, *labels: str) -> Counter:
        return Counter(f"treadle_{name}", help_text, labels, registry=self.registry)

    def histogram(self, name: str, help_text: str) -> Histogram:
        return Histogram(f"treadle_{name}_seconds", help_text, ["model"], registry=self.registry, buckets=SECONDS)


class ModelMetrics:
    """One model's series, looked up once."""

    def __init__(self, metrics: Metrics, name: str) -> None:
        self.name, self._outcomes = name, metrics.outcomes
        self.first_token = metrics.first_token.labels(name)
        self.between_tokens = metrics.between_tokens.labels(name)
        self.duration = metrics.duration.labels(name)
        self.prompt_tokens = metrics.prompt_tokens.labels(name)
        self.cached_tokens = metrics.cached_tokens.labels(name)
        self.completion_tokens = metrics.completion_tokens.labels(name)

    def count(self, series: Outcomes, outcome: str) -> None:
        self._outcomes[series].labels(self.name, outcome).inc()


class _ModelStateCollector(Collector):
    """Reads the models' gauges and totals at each scrape."""

    def __init__(self, entries: Collection[ServedModel]) -> None:
        self._entries = entries

    def collect(self) -> Iterator[Metric]:
        def family(
            kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, help_text: str, values: dict[str, float]
        ) -> Metric:
            series = kind(f"treadle_{name}", help_text, labels=["model"])
            for model, value in values.items():
                series.add_metric([model], value)
            return series

        loaded = {entry.name: float(entry.core is not None) for entry in self._entries}
        yield family(GaugeMetricFamily, "model_loaded", "Whether the model is in memory.", loaded)
        sizes = {entry.name: float(entry.size) for entry in self._entries}
        yield family(GaugeMetricFamily, "model_memory_bytes", "What counts against the memory budget.", sizes)

        stats = {entry.name: entry.engine.stats for entry in self._entries if entry.engine}
        used = {model: 1 - current.pages_free / max(current.pages, 1) for model, current in stats.items()}
        yield family(GaugeMetricFamily, "kv_cache_usage_ratio", "The share of pages that requests hold.", used)
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _TOTALS)):
            for name, field, help_text in table:
                yield family(
                    kind, name, help_text, {model: getattr(current, field) for model, current in stats.items()}
                )

        labels = ["model", "rank", "layer", "expert"]
        experts = CounterMetricFamily("treadle_expert_tokens", "Tokens that each expert has had.", labels=labels)
        for entry in self._entries:
            for *location, tokens in entry.engine.expert_tokens if entry.engine else ():
                experts.add_metric([entry.name, *map(str, location)], tokens)
        yield experts
