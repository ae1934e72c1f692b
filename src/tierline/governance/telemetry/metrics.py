"""The metric histograms. Their attributes come from a program's own names, so a model cannot make new series."""

from functools import cache
from importlib.metadata import version

from opentelemetry.metrics import MeterProvider

VERSION = version("tierline")
_SHORT_DURATION_BUCKETS = [0.01 * 2**power for power in range(14)]
_LONG_DURATION_BUCKETS = [0.1 * 2**power for power in range(14)]
_TOKEN_BUCKETS = [4**power for power in range(14)]
_ROUND_BUCKETS = [1, 2, 3, 5, 8, 13, 20, 30, 50, 100, 300]


class RunHistograms:
    def __init__(self, provider: MeterProvider) -> None:
        histogram = provider.get_meter("tierline", VERSION).create_histogram
        self.model, self.tokens, self.tool, self.agent, self.rounds = (
            histogram(name, unit, description, explicit_bucket_boundaries_advisory=bounds)
            for name, unit, description, bounds in (
                ("gen_ai.client.operation.duration", "s", "One attempt at a model request", _SHORT_DURATION_BUCKETS),
                ("gen_ai.client.token.usage", "{token}", "The input or output tokens of an attempt", _TOKEN_BUCKETS),
                ("gen_ai.execute_tool.duration", "s", "A call, from its start to its result", _SHORT_DURATION_BUCKETS),
                ("gen_ai.invoke_agent.duration", "s", "An agent's work, up to its next stop", _LONG_DURATION_BUCKETS),
                ("tierline.agent.rounds", "{round}", "The rounds of the loop that an agent took", _ROUND_BUCKETS),
            )
        )


get_histograms = cache(RunHistograms)
