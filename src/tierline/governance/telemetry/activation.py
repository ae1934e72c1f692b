"""Decides whether telemetry is on, and starts it.

The check imports nothing, and a bad setting never stops a run.
"""

import sys
import threading

from tierline.core.errors import UsageError, describe_error
from tierline.foundation.system.extras import require_extra
from tierline.governance.telemetry.environment import exporter_names, otel_setting

_lock = threading.Lock()
_setup_attempted = False
_problems: list[str] = []


def activate_telemetry(service: str = "tierline") -> bool:
    """If the program has no provider and the environment asks for an exporter, this sets that up, once."""
    global _setup_attempted
    if otel_setting("OTEL_SDK_DISABLED") == "true":
        return False
    with _lock:
        if not (_setup_attempted or _has_provider("trace")) and (exporter_names("traces") or exporter_names("metrics")):
            _setup_attempted = True
            try:
                require_extra("otel", "Sending it", "opentelemetry")
                require_extra("otel", "Sending it", "opentelemetry.sdk")
                from tierline.governance.telemetry.exporters import start_exporters

                meters = [] if _has_provider("metrics") else exporter_names("metrics")
                start_exporters(service, exporter_names("traces"), meters)
            except Exception as error:
                reason = str(error) if isinstance(error, UsageError) else describe_error(error)
                _problems.append(f"The OTEL_ variables ask for telemetry, and none will be sent. {reason}")
    return _has_provider("trace") or _has_provider("metrics")


def pop_setup_problem() -> str | None:
    """A warning for the user, which is given once."""
    with _lock:
        return _problems.pop() if _problems else None


def flush_telemetry() -> None:
    """Send what is left, for a process that is about to end without running its exit handlers."""
    if exporters := sys.modules.get("tierline.governance.telemetry.exporters"):
        exporters.shutdown_exporters()


def _has_provider(api: str) -> bool:
    """A program that has set one has imported the API. So has the MCP SDK, which sets none."""
    if not (module := sys.modules.get(f"opentelemetry.{api}")):
        return False
    get = getattr(module, "get_tracer_provider" if api == "trace" else "get_meter_provider", None)
    return get is not None and not type(get()).__name__.lstrip("_").startswith(("Proxy", "NoOp"))
