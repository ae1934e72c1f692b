import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.trace import StatusCode


class Seen(SpanProcessor):
    def __init__(self):
        self.started, self.spans, self.reader = 0, [], InMemoryMetricReader()

    def on_start(self, span, parent_context=None):
        self.started += 1

    def on_end(self, span):
        self.spans.append(span)

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def tree(self, parent=None, indent=""):
        """A line for each span, with its outcome unless that is ok, and with ! if it counts as an error."""
        lines = []
        for span in sorted(self.spans, key=lambda span: span.start_time):
            if (span.parent and span.parent.span_id) == parent:
                outcome = span.attributes.get("tierline.outcome", "ok")
                mark = "!" if span.status.status_code == StatusCode.ERROR else ""
                lines += [f"{indent}{span.name}{'' if outcome == 'ok' else f' ({outcome})'}{mark}"]
                lines += self.tree(span.context.span_id, indent + "  ")
        assert indent or len(lines) == self.started, "A span has no parent, or never ended."
        return lines

    def points(self, name):
        (scope,) = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        return [point for metric in scope.metrics if metric.name == name for point in metric.data.data_points]

    def everything(self):
        return "".join(span.to_json() for span in self.spans) + self.reader.get_metrics_data().to_json()


@pytest.fixture
def seen(monkeypatch, caplog):
    """A program's own providers. The API lets them be set only once in a process, so this goes behind it."""
    seen, tracers = Seen(), TracerProvider(shutdown_on_exit=False)
    tracers.add_span_processor(seen)
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", tracers)
    monkeypatch.setattr(metrics._internal, "_METER_PROVIDER", MeterProvider([seen.reader], shutdown_on_exit=False))
    yield seen
    records = caplog.get_records("call")
    assert [record.message for record in records if record.name.startswith(("opentelemetry", "tierline.runs"))] == []
