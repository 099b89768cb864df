"""Prometheus metrics. Each scrape reads them from a daemon's state, so no op pays for them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

from farhand_core.daemon import web
from farhand_core.errors import FailedPreconditionError

if TYPE_CHECKING:
    from prometheus_client import Metric


class Figure(NamedTuple):
    """One metric: a number, or with a `label` a number for each of its values."""

    kind: Literal["counter", "gauge"]
    name: str
    help: str
    value: float | Mapping[str, float]
    label: str = ""


def serving(
    listen: str, read: Callable[[], Iterable[Figure]], access: web.Access
) -> contextlib.AbstractContextManager[None]:
    """Serves what `read` returns at /metrics, with the standard figures for the process."""
    try:
        import prometheus_client as prometheus
    except ImportError:
        raise FailedPreconditionError(
            "--metrics needs prometheus-client: install Farhand's extra `metrics`"
        ) from None

    class Collector(prometheus.registry.Collector):
        def collect(self) -> Iterable[Metric]:
            return map(_family, read())

    registry = prometheus.CollectorRegistry()
    registry.register(Collector())
    prometheus.ProcessCollector(registry=registry)
    page = web.Page(
        "text/plain; version=0.0.4; charset=utf-8", lambda: prometheus.generate_latest(registry)
    )
    return web.serving("metrics", listen, {"/metrics": page}, access)


def _family(figure: Figure) -> Metric:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    make = CounterMetricFamily if figure.kind == "counter" else GaugeMetricFamily
    if not isinstance(figure.value, Mapping):
        return make(figure.name, figure.help, value=figure.value)
    family = make(figure.name, figure.help, labels=[figure.label])
    for label, value in figure.value.items():
        family.add_metric([label], value)
    return family
