"""CliffWalking and Taxi, read from Gymnasium's own tables."""

import itertools

from jaxrl_value.errors import check_flag, check_number
from jaxrl_value.mdp.checks import refuse_unused
from jaxrl_value.mdp.layout import DOWN, LEFT, MOVE_NAMES, RIGHT, UP, Grid
from jaxrl_value.mdp.model import MDP

RAINY_PROBABILITY = 0.8
CLIFF = Grid(("." * 12,) * 3 + ("S" + "C" * 10 + "G",), (UP, RIGHT, DOWN, LEFT), inert="CG")
TOWN = Grid(
    ("R...G", ".....", ".....", ".....", "Y..B."),
    (DOWN, UP, RIGHT, LEFT, (0, 0), (0, 0)),
    depth=20,
    fences=((0, 1), (1, 1), (3, 0), (3, 2), (4, 0), (4, 2)),
)


def cliff_walking(is_slippery: bool = False) -> MDP:
    """Each step costs 1. A step off the cliff costs 100 and leads back to the start."""
    import gymnasium

    check_flag("is_slippery", is_slippery)
    env = gymnasium.make("CliffWalkingSlippery-v1" if is_slippery else "CliffWalking-v1")
    return MDP.from_gymnasium(env, grid=CLIFF, action_names=[MOVE_NAMES[move] for move in CLIFF.moves])


def cliff_walking_slippery(is_slippery: bool = True) -> MDP:
    """CliffWalking in which two moves in three veer to a side."""
    return cliff_walking(is_slippery)


def taxi(is_rainy: bool = False, rainy_probability: float = RAINY_PROBABILITY, fickle_passenger: bool = False) -> MDP:
    """Fetch a passenger from one of four stands, and drop them at another."""
    import gymnasium

    check_flag("is_rainy", is_rainy)
    check_flag("fickle_passenger", fickle_passenger)
    check_number("rainy_probability", rainy_probability, 0, 1)
    if not is_rainy:
        refuse_unused("rainy_probability", rainy_probability, [RAINY_PROBABILITY], "without is_rainy")
    env = gymnasium.make(
        "Taxi-v4", is_rainy=is_rainy, rainy_probability=rainy_probability, fickle_passenger=fickle_passenger
    )
    states = itertools.product(range(5), range(5), [*"RGYB", "aboard"], "RGYB")
    return MDP.from_gymnasium(
        env,
        grid=TOWN,
        state_names=[f"({row}, {column}) {passenger} to {stand}" for row, column, passenger, stand in states],
        action_names=("south", "north", "east", "west", "pickup", "dropoff"),
    )
