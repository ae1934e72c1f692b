"""Tells telemetry when a wait has taken its signal. Most signals are stored while no run is there to observe them."""

from tierline.core import events as e
from tierline.governance.telemetry.protocols import ObservedSessionState


def taken_signals(state: ObservedSessionState, event: e.Event) -> list[e.SignalReceived]:
    """Those that the run learns of with this event, each with the path of its wait."""
    match event:
        case e.SignalReceived() if event.path and not state.ending:
            return [event]
        case e.WaitStarted() if (step := state.step_record(event.path)) and isinstance(step.last, e.SignalReceived):
            return [step.last] if step.last.seq == event.seq else []  # It had come early.
        case e.RunStarted():
            ends = (step.last for steps in state.step_records.values() for step in steps.values())
            signals = (end for end in ends if isinstance(end, e.SignalReceived))
            return [signal for signal in signals if state.last_ending_seq < signal.seq < event.seq]
    return []
