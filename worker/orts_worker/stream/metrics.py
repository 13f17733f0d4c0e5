"""Prometheus metrics, read from the worker at each scrape."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from orts_worker.engine.experiment import FITTED
from orts_worker.stream.ingest import Ingest
from orts_worker.stream.shards import Shards
from orts_worker.stream.vitals import Vitals


class _Collector(Collector):
    def __init__(self, shards: Shards, vitals: Vitals) -> None:
        self._shards = shards
        self._vitals = vitals

    def collect(self) -> Iterator[Metric]:
        fitted = CounterMetricFamily("orts_batches_fitted", "Batches fitted.", labels=["experiment"])
        skipped = CounterMetricFamily(
            "orts_batches_skipped", "Batches skipped.", labels=["experiment", "reason"]
        )
        share = GaugeMetricFamily("orts_allocation_share", "Share of traffic.", labels=["experiment", "arm"])
        ratio = GaugeMetricFamily(
            "orts_level_contrast_ratio", "Level/contrast ratio.", labels=["experiment", "arm"]
        )
        events = CounterMetricFamily("orts_events", "Records read, by outcome.", labels=["outcome"])
        for owner in self._shards.owners.values():
            for key, experiment in owner.shard.roster.experiments.items():
                outcomes = dict(experiment.state.outcomes)
                fitted.add_metric([key], outcomes.pop(FITTED, 0))
                for reason, count in outcomes.items():
                    skipped.add_metric([key, reason], count)
            for key, allocation in owner.allocations.items():
                for arm, value in allocation.shares.items():
                    share.add_metric([key, arm], value)
                for arm, figures in allocation.arms.items():
                    if figures.level_contrast_ratio is not None:
                        ratio.add_metric([key, arm], figures.level_contrast_ratio)
        for outcome, count in self._vitals.events.items():
            events.add_metric([outcome], count)
        yield from (fitted, skipped, share, ratio, events)


def metrics_registry(ingest: Ingest, shards: Shards, vitals: Vitals) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Collector(shards, vitals))
    return registry
