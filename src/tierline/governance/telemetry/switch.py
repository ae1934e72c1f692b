"""Whether anyone receives telemetry. Finding that out imports nothing, and a bad setting never stops a run."""

import os
import sys
import threading

from tierline.core.errors import UsageError, describe
from tierline.foundation.extras import require_extra

_lock = threading.Lock()
_tried = False
_problems: list[str] = []


def is_on(service: str = "tierline") -> bool:
    """If the program has no provider and the environment asks for an exporter, this sets that up, once."""
    global _tried
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    with _lock:
        if not (_tried or _has_provider("trace")) and (exporters("traces") or exporters("metrics")):
            _tried = True
            try:
                require_extra("otel", "Sending it", "opentelemetry")
                require_extra("otel", "Sending it", "opentelemetry.sdk")
                from tierline.governance.telemetry.exporting import start

                start(service, exporters("traces"), [] if _has_provider("metrics") else exporters("metrics"))
            except Exception as error:
                reason = str(error) if isinstance(error, UsageError) else describe(error)
                _problems.append(f"The OTEL_ variables ask for telemetry, and none will be sent. {reason}")
    return _has_provider("trace") or _has_provider("metrics")


def take_problem() -> str | None:
    """What the user should be told, once."""
    with _lock:
        return _problems.pop() if _problems else None


def finish() -> None:
    """Send what is left, for a process that is about to end without running its exit handlers."""
    if exporting := sys.modules.get("tierline.governance.telemetry.exporting"):
        exporting.finish()


def exporters(signal: str) -> list[str]:
    """An endpoint alone asks for OTLP."""
    has_endpoint = setting("OTEL_EXPORTER_OTLP_ENDPOINT") or setting(f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT")
    names = setting(f"OTEL_{signal.upper()}_EXPORTER") or ("otlp" if has_endpoint else "")
    return [name for name in map(str.strip, names.split(",")) if name not in ("", "none")]


def setting(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _has_provider(api: str) -> bool:
    """A program that has set one has imported the API. So has the MCP SDK, which sets none."""
    if not (module := sys.modules.get(f"opentelemetry.{api}")):
        return False
    get = getattr(module, "get_tracer_provider" if api == "trace" else "get_meter_provider", None)
    return get is not None and not type(get()).__name__.lstrip("_").startswith(("Proxy", "NoOp"))
