"""Test an agent without a real model: script the replies, in process or behind a strict server on loopback."""

from tierline.testing.crashes import CrashFailure, CrashReport, crash_test
from tierline.testing.replay import replay
from tierline.testing.scripted import Scripted, call
from tierline.testing.strict import StrictProvider

__all__ = ["CrashFailure", "CrashReport", "Scripted", "StrictProvider", "call", "crash_test", "replay"]
