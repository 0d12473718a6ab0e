"""Taking one group of runs from its start, or its last checkpoint, to its result."""

import dataclasses
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_value.errors import InputError
from jaxrl_value.experiments.plan import Setting
from jaxrl_value.networks.policies import OwnPolicy, Policy
from jaxrl_value.storage import checkpoints
from jaxrl_value.storage.checkpoints import Position
from jaxrl_value.storage.folder import Folder
from jaxrl_value.storage.results import GREEDY, Result
from jaxrl_value.sweeps import scoring
from jaxrl_value.sweeps.greedy import Player
from jaxrl_value.sweeps.programs import Program

Callback = Callable[[int, dict[str, float]], None]

_CALL_SECONDS = 1.0  # the longest that Ctrl-C or the progress bar should wait
_SAVE_SHARE = 0.02  # of the time, at most, goes to checkpoints


class Group(NamedTuple):
    """Runs that train together."""

    number: int
    runs: list[int]
    settings: list[Setting]
    seeds: list[int]

    @property
    def steps(self) -> int:
        return self.settings[0].log_steps[-1] * self.settings[0].agent.num_envs * len(self.runs)


@dataclasses.dataclass
class Worker:
    """Shared by all threads of a sweep. `places` gives the numbers that the caller knows a run by."""

    places: dict[int, list[int]]
    folder: Folder | None
    checkpoint_seconds: float
    callback: Callback | None
    progress: Callable[[int], None]
    stop: threading.Event = dataclasses.field(default_factory=threading.Event)
    _lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def train(self, group: Group, program: Program) -> Result | None:
        """The group's result, or None if it was told to stop."""
        if self.stop.is_set():
            return None
        setting, count = group.settings[0], len(group.runs)
        agent, log_steps, keeps_best = setting.agent, setting.log_steps, setting.evaluation.keep == "best"
        numbers = program.layout.numbers([setting.traced for setting in group.settings])
        state, (done, history, seconds, best) = self._begin(group, program, numbers)
        player = Player(group.settings, group.seeds, program.policy_shapes, program.layout.size)
        judged = {*player.points, *log_steps[-1:] * keeps_best}

        cycles, next_save = 1, time.monotonic() + self.checkpoint_seconds
        with program.running(numbers, setting, state) as advance:
            while done < log_steps[-1]:
                ahead, began = log_steps[len(history) :], time.monotonic()
                pause = next(
                    log_step
                    for log_step in ahead
                    if log_step in judged or log_step == log_steps[-1] or not self.checkpoint_seconds
                )
                end = min(done + cycles * agent.cycle, pause)
                passed = [log_step for log_step in ahead if log_step <= end]
                state, metrics = advance(np.diff(sorted({done, *passed, end})).tolist(), len(passed))
                steps, took = end - done, time.monotonic() - began
                for i, log_step in enumerate(passed):
                    common = {"steps": log_step * agent.num_envs, "seconds": seconds + took * (log_step - done) / steps}
                    point = {name: values[:count, i] for name, values in metrics.items()}
                    point |= {name: np.full(count, x) for name, x in common.items()} | _no_greedy(count)
                    if log_step in judged and log_step < log_steps[-1]:
                        policies, _ = program.finish(numbers, state, count)
                        point[GREEDY] = _curve_point(player, policies, judged, keeps_best)
                        best = _better(best, policies, point) if keeps_best else None
                    history.append(point)
                    if log_step < log_steps[-1]:
                        self._log(group, point)
                done, seconds = end, seconds + took
                cycles = max(1, min(int(steps / agent.cycle * _CALL_SECONDS / (took + 1e-6)), 32 * cycles, 2**20))
                self.progress(steps * agent.num_envs * count)
                stopping = self.stop.is_set() and done < log_steps[-1]
                if self.folder and (stopping or (time.monotonic() > next_save and done < log_steps[-1])):
                    next_save = self._save(group, program, state, Position(done, history, seconds, best))
                if stopping:
                    return None

        policies, diverged = program.finish(numbers, state, count)
        del state
        if keeps_best:
            history[-1][GREEDY] = _curve_point(player, policies, judged, keeps_best)
            arrays = tuple(_better(best, policies, history[-1])[1])
            policies = OwnPolicy.of(policies).replace(arrays=arrays).rebuilt(policies)
        logs = {name: np.stack([point[name] for point in history], 1) for name in history[0]}
        result = Result.of(group.runs, policies, diverged, logs)
        if self.folder:
            self.folder.write(group.number, result)
        # Scored now, so that reports need neither the environment nor a user's code, whose data may change.
        if self.folder or self.callback or any(setting.has_own_code for setting in group.settings):
            result = self.scored(group, result, program.layout.size)
        final = {GREEDY: result.scores["score"]} if result.scores and not keeps_best else {}
        self._log(group, history[-1] | final)
        return result

    def scored(self, group: Group, result: Result, size: int) -> Result:
        """`result` with its scores. It is safe already, so an error here is only reported."""
        try:
            scores = scoring.scores(result.policy, group.settings, group.seeds, size)
        except Exception as error:
            again = "Ask for the scores, or run the same command, to try again."
            warnings.warn(f"Trained runs are kept, but could not be scored ({error!r}). {again}", stacklevel=2)
            return result
        result = dataclasses.replace(result, scores=scores)
        if self.folder:
            self.folder.write_scores(group.number, result, group.settings[0].evaluation.episodes)
        return result

    def _begin(self, group: Group, program: Program, numbers: Any) -> tuple[Any, Position]:
        count = len(group.runs)
        if saved := self.folder and checkpoints.restore(self.folder.checkpoints(group.number), program.shapes, count):
            state, position = saved
            self.progress(position.steps * group.settings[0].agent.num_envs * count)
            history = [point | _no_greedy(count) | point for point in position.history]  # format 1 has none
            return program.layout.place(state), position._replace(history=history)
        state = program.start(numbers, group.seeds)
        if group.settings[0].start:
            pairs = zip(group.settings, group.seeds, strict=True)
            state = program.inherit(
                numbers, state, [s.agent.inheritance(s.start.policy(seed), s.env.spec) for s, seed in pairs if s.start]
            )
        return state, Position(0, [], 0.0)

    def _log(self, group: Group, point: dict[str, np.ndarray]) -> None:
        if self.callback:
            with self._lock:
                for i, run in enumerate(group.runs):
                    for place in self.places.get(run, ()):
                        self.callback(place, {name: values[i].item() for name, values in point.items()})

    def _save(self, group: Group, program: Program, state: Any, position: Position) -> float:
        """Returns when to save next."""
        assert self.folder
        with self._lock:  # one at a time, which bounds the memory that saving takes
            began = time.monotonic()
            checkpoints.save(
                self.folder.checkpoints(group.number), program.layout.rows(state), len(group.runs), position
            )
        pause = (time.monotonic() - began) / _SAVE_SHARE if self.checkpoint_seconds else 0
        return time.monotonic() + max(self.checkpoint_seconds, pause)


def _no_greedy(count: int) -> dict[str, np.ndarray]:
    return {GREEDY: np.full(count, np.nan, np.float32)}


def _curve_point(player: Player, policies: Policy, judged: set[int], needed: bool) -> np.ndarray:
    """A simulator that cannot be opened once more must not end the training, unless the result rests on the curve."""
    try:
        return player.curve_point(policies)
    except InputError:
        raise
    except Exception as error:
        if needed:
            raise
        warnings.warn(f"Greedy evaluation failed ({error!r}). Training goes on without it.", stacklevel=2)
        judged.clear()
        return _no_greedy(len(jax.tree.leaves(policies)[0]))[GREEDY]


def _better(best: Any, policies: Policy, point: dict[str, np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each run's best return so far and that policy's arrays. Of equal returns, the later wins."""
    returns, arrays = np.nan_to_num(point[GREEDY], nan=-np.inf), OwnPolicy.of(policies).arrays
    if best is None:
        return returns, list(arrays)
    won = returns >= best[0]
    return np.maximum(returns, best[0]), [
        np.where(won, new.T, old.T).T for new, old in zip(arrays, best[1], strict=True)
    ]
