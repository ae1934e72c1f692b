"""The limits on one script's time, memory, calls and output."""

from dataclasses import dataclass

from tierline.core.errors import UsageError

MAX_PRINTED = 1_000_000  # Bytes.
MAX_CODE = 200_000  # Characters.
MAX_LIMIT = 1_000_000  # For each of those below.
MAX_CALL_DATA = 64 << 20  # Bytes of the arguments and results of one script's calls, unless its memory is raised.
MAX_PARALLEL_READS = 32  # A result takes memory before it can be measured.


@dataclass(frozen=True)
class ScriptLimits:
    seconds: float
    megabytes: int
    calls: int

    def __post_init__(self) -> None:
        for name, kinds in (("seconds", (int, float)), ("megabytes", (int,)), ("calls", (int,))):
            if not (type(limit := getattr(self, name)) in kinds and 0 < limit <= MAX_LIMIT):
                raise UsageError(f"A script's {name} must be above 0 and at most {MAX_LIMIT:,}, not {limit!r}.")

    @property
    def call_data(self) -> int:
        return max(MAX_CALL_DATA, (self.megabytes << 20) // 4)

    @property
    def out_of_time(self) -> str:
        return f"A script may compute for {self.seconds:g} s, and sleep for as long. Do less in one."
