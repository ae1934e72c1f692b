"""The SDK is loaded with its old tracing off, unless the user asks for it. That warns, and spans its every method."""

import os
from importlib import import_module

_SWITCH = "OTEL_INSTRUMENTATION_A2A_SDK_ENABLED"  # It is read once, at import.


def load_sdk() -> None:
    if _SWITCH not in os.environ:
        os.environ[_SWITCH] = "false"
        try:
            import_module("a2a.utils.telemetry")
        finally:
            os.environ.pop(_SWITCH, None)
