"""Prometheus metrics. They are plain numbers until scraped: the client library's locks cost too much for each token."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from scheduler.messages import Stats
from scheduler.plan import PAGE_TOKENS

BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)


class Histogram:
    def __init__(self) -> None:
        self._counts = [0] * (len(BUCKETS) + 1)
        self._sum = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self._counts[bisect_left(BUCKETS, seconds)] += times
        self._sum += seconds * times

    def family(self, name: str, meaning: str) -> Metric:
        buckets = list(zip([*map(str, BUCKETS), "+Inf"], accumulate(self._counts), strict=True))
        return HistogramMetricFamily(name, meaning, buckets=buckets, sum_value=self._sum)


class Metrics(Collector):
    def __init__(self) -> None:
        self.time_to_first_token = Histogram()
        self.time_between_tokens = Histogram()
        self.queue_time = Histogram()
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.generated_tokens = 0
        self.finished_sequences = 0
        self.aborted_sequences = 0
        self.responses = Counter(dict.fromkeys((200, 429, 500, 503), 0))  # a rate misses a series' first count
        self.stats = Stats(running=0, waiting=0, pages_used=0, pages_total=0, kv_tokens=0, preemptions=0)

    def collect(self) -> Iterator[Metric]:
        stats = self.stats
        usage = stats.pages_used / (stats.pages_total or 1)
        for name, meaning, histogram in (
            ("time_to_first_token", "From submitting a sequence to its first token.", self.time_to_first_token),
            ("time_between_tokens", "From one token of a sequence to the next.", self.time_between_tokens),
            ("queue_time", "From submitting a sequence to its first step.", self.queue_time),
        ):
            yield histogram.family(f"tokenmill_{name}_seconds", meaning)
        for name, meaning, count in (
            ("prompt_tokens", "Prompt tokens taken in.", self.prompt_tokens),
            ("prefix_cache_hit_tokens", "Prompt tokens found in the prefix cache.", self.cached_tokens),
            ("generated_tokens", "Tokens generated.", self.generated_tokens),
            ("requests_finished", "Sequences that ran to their end.", self.finished_sequences),
            ("requests_aborted", "Sequences ended by a hang-up or an error.", self.aborted_sequences),
            ("preemptions", "Times that a sequence gave up its KV pages.", stats.preemptions),
            ("drafted_tokens", "Drafted tokens that the model checked.", stats.drafted),
            ("accepted_tokens", "Drafted tokens that the model kept.", stats.accepted),
        ):
            yield CounterMetricFamily(f"tokenmill_{name}", meaning, count)
        for name, meaning, value in (
            ("requests_running", "Sequences being computed.", stats.running),
            ("requests_waiting", "Sequences in the queue.", stats.waiting),
            ("kv_cache_usage_ratio", "Share of KV pages held by sequences.", usage),
            ("kv_cache_used_pages", "KV pages held by sequences.", stats.pages_used),
            ("kv_cache_used_tokens", "Places in those pages that hold a token.", stats.kv_tokens),
        ):
            yield GaugeMetricFamily(f"tokenmill_{name}", meaning, value)
        responses = CounterMetricFamily("tokenmill_responses", "HTTP requests, by how they ended.", labels=["status"])
        for status, count in self.responses.items():
            responses.add_metric([str(status)], count)
        yield responses

        # Kubernetes' inference gateway picks a replica by these. Its older releases read the last name.
        for name, value in (
            ("num_requests_running", stats.running),
            ("num_requests_waiting", stats.waiting),
            ("kv_cache_usage_perc", usage),
            ("gpu_cache_usage_perc", usage),
        ):
            yield GaugeMetricFamily(f"vllm:{name}", "For the inference gateway.", value)
        pool = GaugeMetricFamily("vllm:cache_config_info", "The KV pool.", labels=["block_size", "num_gpu_blocks"])
        pool.add_metric([str(PAGE_TOKENS), str(stats.pages_total)], 1)
        yield pool
