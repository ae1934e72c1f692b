"""Sets up OpenTelemetry's providers and exporters from the standard OTEL_ variables.

They send from their own threads, and the process waits for them only briefly at exit.
"""

import atexit
import sys
import threading
import time
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tierline.core.errors import UsageError
from tierline.governance.telemetry.environment import otel_setting

SHUTDOWN_SECONDS = 1.5  # For the last batches, at exit. The SDK's own handlers would wait for 30.
_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}

_shutdown_requested = threading.Event()
_shutdown_threads: list[threading.Thread] = []


def start_exporters(service: str, traces: list[str], meters: list[str]) -> None:
    span_exporters = [_load_exporter("traces", name) for name in traces]
    meter_exporters = [_load_exporter("metrics", name) for name in meters]
    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        resource = resource.merge(Resource({SERVICE_NAME: service}))
    if span_exporters:
        tracers = TracerProvider(resource=resource, shutdown_on_exit=False)
        for exporter in span_exporters:
            tracers.add_span_processor(BatchSpanProcessor(exporter))
        trace.set_tracer_provider(tracers)
        _register_shutdown(tracers.shutdown)
    if meter_exporters:
        readers = [
            one if isinstance(one, MetricReader) else PeriodicExportingMetricReader(one) for one in meter_exporters
        ]
        provider = MeterProvider(readers, resource, shutdown_on_exit=False)
        metrics.set_meter_provider(provider)
        _register_shutdown(provider.shutdown)
    atexit.register(shutdown_exporters)


def shutdown_exporters() -> None:
    deadline = time.monotonic() + SHUTDOWN_SECONDS
    _shutdown_requested.set()
    while _shutdown_threads:
        _shutdown_threads.pop().join(max(0.0, deadline - time.monotonic()))


def _register_shutdown(close: Callable[[], object]) -> None:
    """The thread starts now, because some versions of Python start none once they are exiting."""
    thread = threading.Thread(
        target=lambda: _shutdown_requested.wait() and close(), name="tierline-telemetry", daemon=True
    )
    thread.start()
    _shutdown_threads.append(thread)


def _load_exporter(signal: str, name: str) -> Any:
    known = entry_points(group=f"opentelemetry_{signal}_exporter")
    package = ""
    if name == "otlp":
        signal_protocol = otel_setting(f"OTEL_EXPORTER_OTLP_{signal.upper()}_PROTOCOL")
        protocol = signal_protocol or otel_setting("OTEL_EXPORTER_OTLP_PROTOCOL") or "http/protobuf"
        if protocol not in _OTLP:
            raise UsageError(f"Set OTEL_EXPORTER_OTLP_PROTOCOL to {' or '.join(_OTLP)}, not {protocol!r:.40}.")
        name = _OTLP[protocol]
        package = f"opentelemetry-exporter-{name.replace('_', '-')}"
    if name not in known.names:
        advice = f"Install {package}" if package else "Install its package, or name otlp or console"
        raise UsageError(f"There is no exporter of {signal} named {name!r:.40}. {advice}.")
    # Standard output is for the answer, or for a protocol.
    return known[name].load()(**({"out": sys.stderr} if name == "console" else {}))
