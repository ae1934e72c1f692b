"""An OTLP receiver on loopback, which decodes what it is sent with the protocol's own definitions."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@dataclass
class Span:
    name: str
    trace: bytes
    id: bytes
    parent: bytes
    service: str
    process: str
    failed: bool


@dataclass
class Receiver:
    url: str = ""
    spans: list[Span] = field(default_factory=list)
    metrics: set[str] = field(default_factory=set)
    raw: bytes = b""

    def take(self, path, body):
        self.raw += body
        if path == "/v1/metrics":
            groups = ExportMetricsServiceRequest.FromString(body).resource_metrics
            self.metrics |= {one.name for group in groups for scope in group.scope_metrics for one in scope.metrics}
            return
        assert path == "/v1/traces"
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            facts = {pair.key: pair.value.string_value for pair in group.resource.attributes}
            source = facts["service.name"], facts["service.instance.id"]
            for span in (span for scope in group.scope_spans for span in scope.spans):
                ids = span.trace_id, span.span_id, span.parent_span_id
                self.spans.append(Span(span.name, *ids, *source, span.status.code == span.status.STATUS_CODE_ERROR))

    def ancestry(self, span):
        """The spans from the root down to this one. A parent that never arrived is a KeyError."""
        by_id = {span.id: span for span in self.spans}
        return [*(self.ancestry(by_id[span.parent]) if span.parent else []), span]


@contextmanager
def receiving():
    receiver, lock = Receiver(), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            with lock:
                receiver.take(self.path, self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        receiver.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield receiver
        finally:
            server.shutdown()
