"""The metric histograms. Their attributes come from a program's own names, so a model cannot make new series."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import version

from opentelemetry.metrics import Histogram, MeterProvider

VERSION = version("tierline")
# The boundaries of buckets.
_SHORT = [0.01 * 2**power for power in range(14)]
_LONG = [0.1 * 2**power for power in range(14)]
_TOKENS = [4**power for power in range(14)]
_ROUNDS = [1, 2, 3, 5, 8, 13, 20, 30, 50, 100, 300]


class RunHistograms:
    def __init__(self, provider: MeterProvider) -> None:
        meter = provider.get_meter("tierline", VERSION)

        def histogram(name: str, unit: str, buckets: Sequence[float], description: str) -> Histogram:
            return meter.create_histogram(name, unit, description, explicit_bucket_boundaries_advisory=buckets)

        self.model = histogram("gen_ai.client.operation.duration", "s", _SHORT, "One attempt at a model request")
        self.tokens = histogram(
            "gen_ai.client.token.usage", "{token}", _TOKENS, "The input or output tokens of an attempt"
        )
        self.tool = histogram("gen_ai.execute_tool.duration", "s", _SHORT, "A call, from its start to its result")
        self.agent = histogram("gen_ai.invoke_agent.duration", "s", _LONG, "An agent's work, up to its next stop")
        self.rounds = histogram(
            "tierline.agent.rounds", "{round}", _ROUNDS, "The rounds of the loop that an agent took"
        )


get_histograms = cache(RunHistograms)
