"""Taking one group of runs from its start, or its last checkpoint, to its result."""

import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl_value.sweeps import checkpoints, scoring
from jaxrl_value.sweeps.checkpoints import Position
from jaxrl_value.sweeps.engines import Engine
from jaxrl_value.sweeps.folder import Folder
from jaxrl_value.sweeps.plan import Sweep
from jaxrl_value.sweeps.results import Result

Callback = Callable[[int, dict[str, float]], None]

_CALL_SECONDS = 1.0  # the longest that Ctrl-C or the progress bar should wait
_SAVE_SHARE = 0.02  # of the time, at most, goes to checkpoints


@dataclasses.dataclass
class Worker:
    """Shared by all threads of a sweep."""

    sweep: Sweep
    folder: Folder | None
    checkpoint_seconds: float
    callback: Callback | None
    progress: Callable[[int], None]
    stop: threading.Event = dataclasses.field(default_factory=threading.Event)
    _lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def train(self, group: int, runs: list[int], engine: Engine) -> Result | None:
        """The group's result, or None if it was told to stop."""
        if self.stop.is_set():
            return None
        settings, seeds = [self.sweep.setting(run) for run in runs], [self.sweep.seed(run) for run in runs]
        agent, marks = settings[0].agent, settings[0].marks
        numbers = engine.layout.numbers([(setting.agent, setting.env) for setting in settings])
        if saved := self.folder and checkpoints.restore(self.folder.checkpoints(group), engine.shapes, len(runs)):
            state, (done, history, seconds) = engine.layout.place(saved[0]), saved[1]
            self.progress(done * agent.num_envs * len(runs))
            del saved
        else:
            state, done, history, seconds = engine.start(numbers, seeds), 0, [], 0.0

        cycles, next_save = 1, time.monotonic() + self.checkpoint_seconds
        with engine.running(numbers, settings[0].env, state) as advance:
            while done < marks[-1]:
                ahead, began = marks[len(history) :], time.monotonic()
                end = min(done + cycles * agent.cycle, ahead[0 if self.checkpoint_seconds == 0 else -1])
                passed = [mark for mark in ahead if mark <= end]
                state, metrics = advance(np.diff(sorted({done, *passed, end})).tolist(), len(passed))
                steps, took = end - done, time.monotonic() - began
                for i, mark in enumerate(passed):
                    point = {name: values[: len(runs), i] for name, values in metrics.items()}
                    then = seconds + took * (mark - done) / steps
                    history.append(self._log(runs, point, steps=mark * agent.num_envs, seconds=then))
                done, seconds = end, seconds + took
                cycles = max(1, min(int(steps / agent.cycle * _CALL_SECONDS / (took + 1e-6)), 32 * cycles, 2**20))
                self.progress(steps * agent.num_envs * len(runs))
                stopping = self.stop.is_set() and done < marks[-1]
                if self.folder and (stopping or (time.monotonic() > next_save and done < marks[-1])):
                    next_save = self._save(group, engine, state, len(runs), Position(done, history, seconds))
                if stopping:
                    return None

        policies, diverged = engine.finish(numbers, state, len(runs))
        del state
        logs = {name: np.stack([point[name] for point in history], 1) for name in history[0]}
        result = Result(np.array(runs), policies, diverged, logs)
        if self.folder:  # scored now, so that reports need neither the environment nor a user's code
            with self._lock:
                result = result._replace(scores=scoring.scores(policies, settings, seeds))
            self.folder.write(group, result)
        return result

    def _log(self, runs: list[int], metrics: dict[str, Any], **common: float) -> dict[str, np.ndarray]:
        point = metrics | {name: np.full(len(runs), value) for name, value in common.items()}
        if self.callback:
            with self._lock:
                for i, run in enumerate(runs):
                    self.callback(run, {name: values[i].item() for name, values in point.items()})
        return point

    def _save(self, group: int, engine: Engine, state: Any, runs: int, position: Position) -> float:
        """Returns when to save next."""
        assert self.folder
        with self._lock:  # one at a time, which bounds the memory that saving takes
            began = time.monotonic()
            checkpoints.save(self.folder.checkpoints(group), engine.layout.rows(state), runs, position)
        pause = (time.monotonic() - began) / _SAVE_SHARE if self.checkpoint_seconds else 0
        return time.monotonic() + max(self.checkpoint_seconds, pause)
