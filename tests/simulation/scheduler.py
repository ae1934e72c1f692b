"""Simulated processes on simulated time. Each has an event loop of its own, and runs only when it is given a turn.

So a process can be killed or frozen between any two iterations of its loop, and a history always takes one course.
"""

import asyncio
import heapq
import itertools
import math

EPOCH = 1_800_000_000 - 1_800_000_000 % 86_400 + 30_000  # A morning, so that no history reaches midnight by itself.
MAX_TURNS = 400_000


class NoSelector:
    def select(self, timeout):
        return []


class SimulatedLoop(asyncio.BaseEventLoop):
    def __init__(self, scheduler):
        super().__init__()
        self._selector = NoSelector()
        self._scheduler = scheduler
        self.skipped = 0.0  # Seconds that pass for this loop alone, while the remains of a dead process are cleared.

    def time(self):
        return self._scheduler.now + self.skipped

    def next_time(self):
        if self._ready:
            return -math.inf
        return self._scheduled[0].when() if self._scheduled else math.inf

    def run_once(self):
        self.stop()
        self.run_forever()

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


class SimulatedProcess:
    def __init__(self, scheduler, name):
        self.name = name
        self.loop = SimulatedLoop(scheduler)
        self.loop.set_exception_handler(lambda loop, context: self.alive and scheduler.on_error(self, context))
        self.loop.process = self
        self.alive = True
        self.frozen_until = 0.0

    def next_time(self):
        return max(self.loop.next_time(), self.frozen_until)

    def clear_remains(self):
        """Its store and its tools no longer answer it, so nothing that it does from here on has any effect."""
        for _ in range(100):
            if not (tasks := asyncio.all_tasks(self.loop)):
                break
            for task in tasks:
                task.cancel()
            for _ in range(10):
                self.loop.run_once()
            self.loop.skipped += 10
        self.loop.close()


class Scheduler:
    def __init__(self, chance, clock, on_error):
        self.now = 0.0
        self.clock_error = 0.0  # By which the wall clock is wrong.
        self.processes = []
        self.on_error = on_error
        self._chance = chance
        self._clock = clock
        self._actions = []
        self._numbers = itertools.count()
        self._turns = 0
        self.set_clock(0.0)

    def start(self, name):
        self.processes.append(process := SimulatedProcess(self, name))
        return process

    def after(self, seconds, action):
        """Do something outside all processes."""
        heapq.heappush(self._actions, (self.now + seconds, next(self._numbers), action))

    def set_clock(self, error):
        self.clock_error = error
        self._clock.move_to(EPOCH + self.now + error)

    def run(self, seconds):
        end = self.now + seconds
        while True:
            times = [(process.next_time(), process) for process in self.processes if process.alive]
            ready = [process for time, process in times if time <= self.now]
            has_action = bool(self._actions) and self._actions[0][0] <= self.now
            if has_action and (not ready or self._chance.random() < 0.7):
                heapq.heappop(self._actions)[2]()
            elif ready:
                self._give_turn(self._chance.choice(ready))
            elif self.now >= end:
                return
            else:
                self.now = min([end, *(time for time, _ in times), *(action[0] for action in self._actions[:1])])
                self.set_clock(self.clock_error)

    def _give_turn(self, process):
        self._turns += 1
        if self._turns > MAX_TURNS:
            raise TimeoutError(f"{process.name} never comes to rest.")
        try:
            process.loop.run_once()
        except SystemExit as error:
            self.on_error(process, {"message": "SystemExit ended the process", "exception": error})
