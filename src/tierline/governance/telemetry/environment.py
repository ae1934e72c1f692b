"""The standard OTEL_ environment variables."""

import os


def otel_setting(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def exporter_names(signal: str) -> list[str]:
    """An endpoint alone asks for OTLP."""
    endpoints = ("OTEL_EXPORTER_OTLP_ENDPOINT", f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT")
    default = "otlp" if any(map(otel_setting, endpoints)) else ""
    names = otel_setting(f"OTEL_{signal.upper()}_EXPORTER") or default
    return [name for name in map(str.strip, names.split(",")) if name not in ("", "none")]


def should_capture_content() -> bool:
    return otel_setting("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT") in ("span_only", "span_and_event", "true")
