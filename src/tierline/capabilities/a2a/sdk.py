"""Loads the A2A SDK with its legacy tracing off, unless the user asks for it.

That tracing emits warnings, and opens a span for every method of the SDK.
"""

import os
from importlib import import_module

_TRACING_VARIABLE = "OTEL_INSTRUMENTATION_A2A_SDK_ENABLED"  # It is read once, at import.


def load_sdk() -> None:
    if _TRACING_VARIABLE not in os.environ:
        os.environ[_TRACING_VARIABLE] = "false"
        try:
            import_module("a2a.utils.telemetry")
        finally:
            os.environ.pop(_TRACING_VARIABLE, None)
