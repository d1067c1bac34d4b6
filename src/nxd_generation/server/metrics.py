"""Prometheus metrics."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from ..stats import Stats

_SECONDS = [scale * step for scale in (0.001, 0.01, 0.1, 1, 10) for step in (1, 2.5, 5)]
_FROM_STATS = {
    "generated_tokens": "Tokens generated",
    "prefill_positions": "Positions that prefill graphs computed, padding included",
    "reused_positions": "Prompt tokens that a slot already held",
    "drafted_tokens": "Drafts offered",
    "accepted_tokens": "Drafts accepted",
    "host_sampled_steps": "Steps in which the host chose some row's token",
    "graph_calls": "Graphs run",
    "graph_seconds": "Time spent in graphs",
}


class Metrics(Collector):
    def __init__(self, stats: Stats, gauges: dict[str, tuple[str, Callable[[], float]]]) -> None:
        self._stats, self.registry = stats, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        for name, (about, read) in gauges.items():
            Gauge(f"nxd_{name}", about, registry=self.registry).set_function(read)
        self.first_token, self.per_token = (
            Histogram(f"nxd_{name}_seconds", about, buckets=_SECONDS, registry=self.registry)
            for name, about in (("time_to_first_token", "From a request's arrival"), ("time_per_token", "After that"))
        )
        self.responses = Counter("nxd_responses", "To the two generating routes", ["status"], registry=self.registry)

    def collect(self) -> Iterator[CounterMetricFamily]:
        for name, about in _FROM_STATS.items():
            yield CounterMetricFamily(f"nxd_{name}", about, getattr(self._stats, name))

    def observe(self, before: int, gained: int, seconds: float) -> None:
        self._stats.generated_tokens += gained
        if before:
            for _ in range(gained):
                self.per_token.observe(seconds / gained)
        elif gained:
            self.first_token.observe(seconds)
