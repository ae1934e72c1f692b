"""`SignalState`: the waits of a session that are open, and the signals that came before any wait for them."""

from datetime import datetime

from tierline.core.events import SignalReceived, WaitStarted


class SignalState:
    def __init__(self) -> None:
        self.waits: dict[str, WaitStarted] = {}  # By path.
        self.keys: set[str] = set()  # Of all that have come.
        self._waits_by_name: dict[str, dict[str, WaitStarted]] = {}
        self._queued: list[SignalReceived] = []

    @property
    def awaited_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(wait.name for wait in self.waits.values()))

    def count_queued(self, now: datetime) -> int:
        return sum(signal.expires > now for signal in self._queued)

    def wait_for(self, signal: SignalReceived) -> WaitStarted | None:
        """The oldest open wait that this signal would end."""
        waits = self._waits_by_name.get(signal.name_digest, {}).values()
        return next((wait for wait in waits if signal.wait in (None, wait.path) and _is_in_time(signal, wait)), None)

    def accepts(self, signal: SignalReceived) -> bool:
        return signal.key not in self.keys and (signal.wait is None or self.wait_for(signal) is not None)

    def receive(self, signal: SignalReceived) -> None:
        self.keys.add(signal.key)
        if signal.path:
            self.close(signal.path)
        else:
            self._queued.append(signal)

    def put_back(self, signal: SignalReceived) -> None:
        self._queued.append(signal)
        self._queued.sort(key=lambda queued: queued.sent)

    def open(self, wait: WaitStarted) -> SignalReceived | None:
        """Returns the signal that ends it at once, if one has come."""
        self._queued = [signal for signal in self._queued if signal.expires > wait.at]
        for position, signal in enumerate(self._queued):
            if signal.name_digest == wait.name_digest and _is_in_time(signal, wait):
                return self._queued.pop(position)
        self.waits[wait.path] = wait
        self._waits_by_name.setdefault(wait.name_digest, {})[wait.path] = wait
        return None

    def close(self, path: str) -> None:
        if wait := self.waits.pop(path, None):
            del self._waits_by_name[wait.name_digest][path]
            if not self._waits_by_name[wait.name_digest]:
                del self._waits_by_name[wait.name_digest]


def _is_in_time(signal: SignalReceived, wait: WaitStarted) -> bool:
    return wait.until is None or signal.sent <= wait.until
