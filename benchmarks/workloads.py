"""What is timed, against whom, and the ratios to reach."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


class Target(NamedTuple):
    """Our rate over that of the fastest other side."""

    must: float | None = None
    goal: float | None = None


@dataclass(frozen=True)
class Workload:
    task: str  # which function of each side runs it
    settings: dict[str, Any]  # the same for all sides; `total_steps` counts one seed's environment steps
    others: tuple[str, ...]  # `--quick` keeps the first that is installed
    targets: dict[str, Target] = field(default_factory=dict)  # by the JAX version from which each applies
    unit: str = "steps"
    repeats: int = 3
    learned: float | None = None  # the greedy return that shows learning; None where the run is too short for any
    share: float = 0.5  # of the seeds must reach `learned`
    same_updates: bool = True  # whether the counts of gradient updates must match; a table makes none
    quick: bool = False  # whether `--quick` includes it
    gpu: dict[str, Any] | None = None  # the settings that change on a GPU; None leaves the workload out there

    def target(self, jax_version: str) -> Target:
        reached = [since for since in self.targets if _release(since) <= _release(jax_version)]
        return self.targets[max(reached, key=_release)] if reached else Target()

    def on_gpu(self) -> "Workload":
        if self.gpu is None:
            return self
        settings, targets = self.settings | self.gpu, {"0.10": Target(goal=2)}
        return replace(self, settings=settings, others=("plain",), targets=targets, repeats=2)

    def stretched(self, length: float) -> "Workload":
        """The same with `length` times the steps after the warm-up, in whole rollouts. Shorter runs need not learn."""
        s = self.settings
        if "total_steps" not in s:
            return self
        rollout, warmup = s["num_envs"] * s.get("rollout_steps", 1), s.get("warmup_steps", 0)
        steps = warmup + rollout * max(1, round((s["total_steps"] - warmup) * length / rollout))
        return replace(self, settings=s | {"total_steps": steps}, learned=self.learned if length >= 1 else None)


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])


LEARNER = {"gamma": 0.99, "episodes": 32}
TABULAR = LEARNER | {"learning_rate": 0.1, "epsilon": 0.3, "episodes": 256}
DEEP = LEARNER | {"epsilon_start": 1.0, "epsilon_end": 0.05, "epsilon_fraction": 0.5}
DQN = DEEP | {
    "env": "CartPole-v1",
    "seeds": 16,
    "num_envs": 10,
    "hidden": [120, 84],
    "batch_size": 128,
    "capacity": 10_000,
    "learning_rate": 1e-3,
    "updates_per_step": 1,
    "target_period": 50,
    "huber": None,
    "max_grad_norm": None,
    "warmup_steps": 1_000,
    "total_steps": 40_000,
}
WIDE_DQN = DQN | {"seeds": 2, "num_envs": 1024, "batch_size": 1024, "capacity": 102_400, "warmup_steps": 10_240}
HOST_DQN = DQN | {"seeds": 1, "num_envs": 1, "updates_per_step": 0.25, "huber": 1.0, "max_grad_norm": 10.0}
PQN = DEEP | {
    "env": "Breakout-MinAtar",
    "seeds": 4,
    "num_envs": 128,
    "rollout_steps": 32,
    "epochs": 2,
    "minibatches": 32,
    "trace_decay": 0.65,
    "learning_rate": 5e-4,
    "max_grad_norm": 10.0,
    "episodes": 8,
    "total_steps": 4 * 4096,
}
RECURRENT = {
    "env": "CartPole-v1",
    "width": 128,
    "num_envs": 32,
    "rollout_steps": 64,
    "minibatches": 4,
    "trace_decay": 0.95,
    "learning_rate": 3e-3,
    "total_steps": 24 * 2048,
}
PONG = {"env": "ALE/Pong-v5", "hidden": None, "batch_size": 32, "learning_rate": 1e-4, "episodes": 0}
EXACT = {"gamma": 0.99, "tol": 1e-3}

WORKLOADS = {
    "tabular-envs": Workload(
        "tabular",
        TABULAR | {"seeds": 1, "num_envs": 4096, "total_steps": 4096 * 6000},
        ("plain",),
        {"0.10": Target(12, 30)},
        learned=0.5,
        same_updates=False,
        quick=True,
        gpu={"num_envs": 65_536, "total_steps": 65_536 * 20_000},
    ),
    "tabular-seeds": Workload(
        "tabular",
        TABULAR | {"seeds": 1024, "num_envs": 1, "total_steps": 12_000, "episodes": 32},
        ("plain",),
        {"0.10": Target(10, 30)},
        learned=0.05,
        same_updates=False,
        quick=True,
        gpu={"total_steps": 50_000},
    ),
    "dqn-sweep": Workload(
        "dqn",
        DQN,
        ("plain", "rejax"),
        {"0.10": Target(2, 3), "0.11": Target(1.4, 2)},
        learned=50,
        quick=True,
        gpu={"seeds": 1024, "total_steps": 30_000},
    ),
    "dqn-wide": Workload(
        "dqn",
        WIDE_DQN | {"total_steps": 1024 * 1000},
        ("plain", "rejax"),
        {"0.10": Target(1.8, 2.5), "0.11": Target(1.2, 2)},
        repeats=5,
        learned=50,
        quick=True,
        gpu={"num_envs": 65_536, "capacity": 2**20, "warmup_steps": 65_536, "total_steps": 65_536 * 3000},
    ),
    "dqn-single": Workload(
        "dqn",
        DQN | {"seeds": 1, "total_steps": 40_000},
        ("plain", "rejax"),
        {"0.10": Target(1)},
        learned=50,
        gpu={},
    ),
    "pqn": Workload(
        "pqn",
        PQN,
        ("plain",),
        {"0.10": Target(10, 20)},
        repeats=2,
        quick=True,
        gpu={"seeds": 16, "total_steps": 100 * 4096},
    ),
    "pqn-rnn": Workload(
        "pqn_rnn",
        PQN | RECURRENT,
        ("plain",),
        {"0.10": Target(1.5, 3)},
        learned=30,
        gpu={"seeds": 256},
    ),
    "time-to-solve": Workload(  # each side picks its own algorithm and settings; `--external` brings the others
        "time_to_solve",
        {"env": "CartPole-v1", "first_seed": 1000, "seeds": 32, "episodes": 32},
        (),
        {"0.10": Target(15, 40)},
        unit="seeds",
        repeats=1,
        learned=475,
        share=0.9,
        same_updates=False,
    ),
    "forest": Workload(
        "solve",
        EXACT | {"model": "Forest", "options": {"num_states": 1_000_000}},
        ("quantecon", "mdpax"),
        {"0.10": Target(8, 20)},
        unit="states",
        repeats=3,
        quick=True,
    ),
    "random-mdp": Workload(
        "solve",
        EXACT | {"model": "RandomMDP", "options": {"num_states": 200_000, "num_actions": 4, "num_outcomes": 4}},
        ("quantecon",),
        {"0.10": Target(2, 4)},
        unit="states",
        repeats=5,
        quick=True,
    ),
    "slippery-grid": Workload(
        "solve",
        EXACT | {"model": "Gridworld", "options": {"side": 1000, "slip": 0.2}},
        ("quantecon",),
        unit="states",
        repeats=1,
    ),
    "prioritized-replay": Workload(
        "replay",
        {"capacity": 2**17, "num_envs": 16, "obs_size": 4, "batch_size": 128, "rounds": 5000},
        ("flashbax",),
        {"0.10": Target(2)},
        unit="batches",
        repeats=5,
        quick=True,
    ),
    "host-cartpole": Workload(
        "dqn",
        HOST_DQN | {"env": "gymnasium:CartPole-v1", "batch_size": 64, "total_steps": 10_000, "episodes": 8},
        ("stable-baselines3",),
        {"0.10": Target(3)},
        repeats=2,
        learned=50,
    ),
    "host-pong": Workload(
        "dqn",
        HOST_DQN | PONG | {"warmup_steps": 100, "total_steps": 4_000},
        ("stable-baselines3",),
        {"0.10": Target(1.5)},
        repeats=3,
    ),
    "overhead": Workload(  # a run folder, a progress bar and greedy evaluation may cost 8%
        "dqn",
        DQN | {"total_steps": 140_000, "record": True},
        ("unrecorded",),
        {"0.10": Target(1 / 1.08)},
        repeats=2,
        learned=50,
    ),
}
