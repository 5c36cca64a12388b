"""A run's time limit."""

import time


class Clock:
    """Counts the time that a run has taken, over all its starts, and keeps enough back to validate and save."""

    def __init__(self, minutes: float | None) -> None:
        self.minutes, self.kept_back = minutes, 0.0
        self.start(0)

    def start(self, seconds: float) -> None:
        self._zero = time.perf_counter() - seconds

    def use_up(self) -> None:
        self.start(max(self.seconds(), 60 * (self.minutes or 0) - self.kept_back))

    def seconds(self) -> float:
        return time.perf_counter() - self._zero

    def share(self) -> float:
        """How much of the time for training steps is gone, from 0 to 1."""
        if self.minutes is None:
            return 0.0
        return min(1.0, self.seconds() / max(60 * self.minutes - self.kept_back, 1e-6))
