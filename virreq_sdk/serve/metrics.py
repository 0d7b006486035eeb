"""Counters for Prometheus."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter("virreq_requests", "Requests answered.", ["operation", "status"], registry=registry)
        self._seconds = Histogram("virreq_request_seconds", "Time to answer.", ["operation"], registry=registry)

    def observe(self, operation: str, status: int, seconds: float) -> None:
        self._requests.labels(operation, status).inc()
        self._seconds.labels(operation).observe(seconds)

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"virreq_{name}", meaning, registry=self.registry).set_function(read)
