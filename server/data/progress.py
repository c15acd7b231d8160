"""How far the run has come, and the learning rate that follows from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Amount = tuple[float, int]  # epochs and batches


@dataclass
class Progress:
    epochs: float | None
    seconds: float | None
    schedule: Callable[[float, float], float]  # (progress before a step, after it) -> factor
    batches: int | None = None
    elapsed: float = 0.0
    idle: float = 0.0  # the part of `elapsed` in which nobody could train
    _stood_at: tuple[float, float] = (0.0, 0.0)  # the time and the progress by time when it last stood still

    def limit_time(self, seconds: float) -> None:
        self.seconds = seconds

    def pass_time(self, seconds: float, is_training: bool) -> None:
        """Idle time counts towards the limit but not the schedule, whose rest is spread over the time that is left."""
        if seconds and not is_training:
            self._stood_at, self.idle = (self.elapsed + seconds, self._by_time(self.elapsed)), self.idle + seconds
        self.elapsed += seconds

    def at(self, done: Amount, seconds_ahead: float = 0.0) -> float:
        by_data = max(
            amount / limit if limit else 0.0 for amount, limit in zip(done, (self.epochs, self.batches), strict=True)
        )
        return min(1.0, max(by_data, self._by_time(self.elapsed + seconds_ahead), 0.0))

    @property
    def is_out_of_time(self) -> bool:
        return self.seconds is not None and self.elapsed >= self.seconds

    def seconds_left(self, progress: float) -> float:
        by_pace = (self.elapsed - self.idle) * (1 - progress) / progress
        return by_pace if self.seconds is None else min(by_pace, max(0.0, self.seconds - self.elapsed))

    def rate_factor(self, done: Amount, step: Amount, seconds: float, seconds_ahead: float = 0.0) -> float:
        """For a step that starts after `done`, covers `step` and takes `seconds`."""
        after = (done[0] + step[0], done[1] + step[1])
        return self.schedule(self.at(done, seconds_ahead), self.at(after, seconds_ahead + seconds))

    def state_dict(self, limit: float | None) -> dict[str, Any]:
        return {"elapsed": self.elapsed, "idle": self.idle, "stood_at": self._stood_at, "max_time": limit}

    def load_state_dict(self, state: dict[str, Any], limit: float | None) -> None:
        """Another limit stretches the whole schedule."""
        self.elapsed, self.idle = state["elapsed"], state.get("idle", 0.0)
        self._stood_at = state["stood_at"] if limit and state.get("max_time") == limit else (self.idle, 0.0)

    def _by_time(self, elapsed: float) -> float:
        since, share = self._stood_at
        if not self.seconds or self.seconds <= since:
            return share
        return min(1.0, share + (1 - share) * (elapsed - since) / (self.seconds - since))
