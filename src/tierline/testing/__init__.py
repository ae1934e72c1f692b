"""Test tools for agents: scripted models, a strict mock provider, crash tests and session replay."""

from tierline.testing.crashes import CrashFailure, CrashReport, crash_test
from tierline.testing.replay import replay
from tierline.testing.scripted import Scripted, call
from tierline.testing.strict import StrictProvider

__all__ = ["CrashFailure", "CrashReport", "Scripted", "StrictProvider", "call", "crash_test", "replay"]
