"""Models in which an agent walks over a map."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl_value.errors import InputError, check_flag, check_number, unknown
from jaxrl_value.mdp.checks import check_size, refuse_unused
from jaxrl_value.mdp.layout import DOWN, LEFT, MOVE_NAMES, RIGHT, UP, WALL, Grid
from jaxrl_value.mdp.model import MDP
from jaxrl_value.mdp.text_map import parse_map

CLOCKWISE = (UP, RIGHT, DOWN, LEFT)
LAKES = {
    "4x4": "SFFF FHFH FFFH HFFG",
    "8x8": "SFFFFFFF FFFFFFFF FFFHFFFF FFFFFHFF FFFHFFFF FHHFFFHF FHFFHFHF FFFHFFFG",
}
# The defaults of options that some maps, or other options, leave without effect.
STEP_REWARD, GOAL_REWARD, HOLE_REWARD = -1.0, -1.0, -100.0
SUCCESS_RATE, REWARD_SCHEDULE = 1 / 3, (1, 0, 0)


def two_cell() -> MDP:
    """Two cells and no end. Walking into a wall costs 1, and going from L1 to L2 pays 1."""
    grid = Grid(("..",), (LEFT, RIGHT))
    reward = [[-1, 1], [0, -1]]
    return _on_grid(grid, grid.neighbours()[..., None], 1, reward, name="TwoCell", state_names=("L1", "L2"))


def gridworld_3_5() -> MDP:
    """Sutton and Barto's example 3.5: any action jumps from A to a for 10, and from B to b for 5."""
    grid = Grid((".A.B.", ".....", "...b.", ".....", ".a..."), CLOCKWISE)
    target = grid.neighbours()
    reward = np.where(target == np.arange(len(target))[:, None], -1, 0)
    for origin, paid in (("A", 10), ("B", 5)):
        target[grid.where(origin)] = grid.where(origin.lower()).argmax()
        reward[grid.where(origin)] = paid
    return _on_grid(grid, target[..., None], 1, reward, name="Gridworld-3.5", start=np.full(25, 1 / 25))


def gridworld_4_1() -> MDP:
    """Sutton and Barto's example 4.1: each step costs 1 until one of two corners is reached."""
    return gridworld(["G...", "....", "....", "...G"]).replace(name="Gridworld-4.1")


def gridworld(
    desc: str | Sequence[str] = ("S...", ".#.H", "....", "H..G"),
    slip: float = 0.0,
    step_reward: float = STEP_REWARD,
    goal_reward: float = GOAL_REWARD,
    hole_reward: float = HOLE_REWARD,
) -> MDP:
    """A map of floor (. or F), walls (#), starts (S), goals (G) and holes (H).

    A move veers to one side or the other with probability `slip`. It pays the reward of the cell that it ends in.
    """
    check_number("slip", slip, 0, 1)
    rewards = {"goal_reward": goal_reward, "hole_reward": hole_reward, "step_reward": step_reward}
    for name, reward in rewards.items():
        check_number(name, reward)
    grid = Grid(parse_map(desc, ".F#SGH"), CLOCKWISE, inert="GH" + WALL)
    mdp = _walk(grid, [slip / 2, 1 - slip, slip / 2] if slip else [1], *rewards.values(), name="Gridworld")
    defaults = GOAL_REWARD, HOLE_REWARD, STEP_REWARD
    for (name, reward), default, (kind, present) in zip(rewards.items(), defaults, _payers(grid).items(), strict=True):
        if not present:
            refuse_unused(name, reward, [default], f"on a map without {kind}")
    return mdp


def frozen_lake(
    map_name: str = "4x4",
    desc: str | Sequence[str] | None = None,
    is_slippery: bool = True,
    success_rate: float = SUCCESS_RATE,
    reward_schedule: Sequence[float] = REWARD_SCHEDULE,
) -> MDP:
    """Gymnasium's FrozenLake. `reward_schedule` is paid for reaching the goal, a hole and ice."""
    check_flag("is_slippery", is_slippery)
    check_number("success_rate", success_rate, 0, 1)
    if not is_slippery:
        refuse_unused("success_rate", success_rate, [SUCCESS_RATE, 1], "without is_slippery")
    if not isinstance(reward_schedule, Sequence) or len(reward_schedule) != 3:
        raise InputError(f"reward_schedule must be three numbers, for goal, hole and ice, not {reward_schedule!r}.")
    for reward in reward_schedule:
        check_number("reward_schedule", reward)
    if desc is None:
        if str(map_name) not in LAKES:
            raise unknown("map_name", map_name, LAKES)
        desc = LAKES[map_name].split()
    else:
        refuse_unused("map_name", map_name, [None, "4x4"], "when desc gives the map")
    grid = Grid(parse_map(desc, "SFHG"), (LEFT, DOWN, RIGHT, UP), inert="GH")
    side = (1 - success_rate) / 2
    chances = [side, success_rate, side] if is_slippery else [1]
    mdp = _walk(grid, chances, *reward_schedule, name="FrozenLake-v1", max_steps=100)
    entries = zip(_payers(grid).values(), reward_schedule, REWARD_SCHEDULE, strict=True)
    if not any(present and reward != default for present, reward, default in entries):
        refuse_unused("reward_schedule", tuple(reward_schedule), [REWARD_SCHEDULE], "on a map that lacks those cells")
    return mdp


def frozen_lake_8x8(map_name: str = "8x8", desc: str | Sequence[str] | None = None, **options: Any) -> MDP:
    """FrozenLake on its larger map, with twice the time."""
    if desc is not None:
        refuse_unused("map_name", map_name, [None, "8x8"], "when desc gives the map")
    lake = frozen_lake(map_name, **options) if desc is None else frozen_lake(desc=desc, **options)
    return lake.replace(name="FrozenLake8x8-v1", max_steps=200)


_8x8 = functools.partial(frozen_lake, map_name="8x8")
frozen_lake_8x8.__wrapped__ = _8x8  # type: ignore[attr-defined]  # gives it that signature


def _walk(grid: Grid, chances: Sequence[float], goal: float, hole: float, step: float, **options: Any) -> MDP:
    """A walk that ends in goals and holes. `chances` are [straight on], or [one side, straight on, the other]."""
    inert = grid.where(grid.inert)
    check_size(len(inert), 4, len(inert) * 4 * len(chances))
    start = grid.where("S") if grid.where("S").any() else ~inert
    if not start.any():
        raise InputError("The map has no cell to start from.")
    headings = (np.arange(4)[:, None] + np.arange(len(chances)) - len(chances) // 2) % 4
    target = grid.neighbours()[:, headings]
    target[inert] = np.flatnonzero(inert)[:, None, None]
    reward = np.select([grid.where("G"), grid.where("H")], [goal, hole], float(step))[target]
    reward[inert] = 0
    return _on_grid(grid, target, [[chances]], reward, inert[target], start=start / start.sum(), **options)


def _payers(grid: Grid) -> dict[str, bool]:
    """Whether the map has each of the three things that pay a reward."""
    floor = ~grid.where(grid.inert)
    found = {"goals": grid.where("G"), "holes": grid.where("H"), "moves onto floor": floor[grid.neighbours()[floor]]}
    return {kind: bool(cells.any()) for kind, cells in found.items()}


def _on_grid(grid: Grid, *outcomes: Any, **options: Any) -> MDP:
    return MDP.from_outcomes(*outcomes, grid=grid, action_names=[MOVE_NAMES[move] for move in grid.moves], **options)
