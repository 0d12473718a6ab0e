"""A model's arrays and states given by label, and inputs that say more than a table does."""

import numpy as np
import pandas as pd
import pytest
from gymnasium.envs.toy_text import CliffWalkingEnv
from numpy.testing import assert_array_equal
from scipy import sparse

from jaxrl_value.errors import InputError
from jaxrl_value.mdp.model import MDP

NAMES = {"state_names": ["low", "mid", "high"], "action_names": ["wait", "sell"]}
P, R = np.stack([np.eye(3), np.eye(3)[[1, 2, 2]]], 1), np.arange(6.0).reshape(3, 2)


def frame(table, columns="action_names"):
    return pd.DataFrame(table, NAMES["state_names"], NAMES[columns]).sort_index().sort_index(axis=1)


def test_frames_are_read_by_label():
    start, ends, legal = [0.5, 0.3, 0.2], [False, False, True], R != 1
    due = MDP.from_arrays(P, R, terminal=ends, start=start, legal=legal)
    given = {"start": frame(np.c_[start, start]).wait, "legal": frame(legal)} | NAMES
    matrices = [frame(P[:, action], "state_names") for action in range(2)]
    for mdp in (
        MDP.from_arrays(matrices, frame(R), terminal=frame(np.c_[ends, ends]).wait, action_first=True, **given),
        MDP.from_sparse(sparse.csr_array(P.reshape(6, 3)), frame(R).T, terminal=["high"], **given),
        MDP.from_arrays(P, pd.DataFrame(R, list("cba")), terminal=[0, 0, 1], **given),
    ):
        for field in "next_state", "reward", "terminal", "legal", "start":
            assert_array_equal(getattr(mdp, field), getattr(due, field))
    assert_array_equal(mdp.replace(reward=frame(-R)).reward[..., 0], -R)
    with pytest.raises(InputError, match="Did you mean 'high'"):
        MDP.from_arrays(P, frame(R).rename({"high": "hihg"}), **NAMES)


def test_numbers_that_are_names():
    def read(**options):
        mdp = MDP.from_arrays(P, R, state_names=[-1, 0, 5], **options)
        return mdp.start.argmax(), np.flatnonzero(mdp.terminal[:, 0]).tolist()

    assert read(terminal=np.array([0])) == (0, [0])
    assert read(start=5, terminal=[0, 5]) == read(start=2, terminal={"0", "5"}) == (2, [1, 2])
    for options in {"start": 0}, {"terminal": [0]}, {"terminal": pd.Series([0])}:
        with pytest.raises(InputError, match="state 0 is ambiguous"):
            read(**options)


@pytest.mark.parametrize("matrix", [np.array, sparse.csr_array])
def test_a_list_of_reward_vectors_is_ambiguous(matrix):
    matrices = [matrix(np.eye(2))] * 2
    with pytest.raises(InputError, match="one per action or one per state"):
        MDP.from_arrays(matrices, list(R[:2]), action_first=True)
    assert_array_equal(MDP.from_arrays(matrices, R[:2].tolist(), action_first=True).reward[..., 0], R[:2])


def test_a_column_of_costs(tmp_path):
    path, text = tmp_path / "model.csv", "s,a,next,p,r,done,{}\nx,go,x,1,5,0,2"
    path.write_text(text.format("costume"))
    assert MDP.from_csv(path).reward.item() == 5
    path.write_text(text.format("holdingCost ($)"))
    with pytest.raises(InputError, match="Subtract it"):
        MDP.from_csv(path)


def test_a_subclass_must_follow_its_table():
    class Cliff(CliffWalkingEnv):
        bonus, first = 0, 36

        def reset(self, **options):
            info = super().reset(**options)[1]
            self.s = self.first
            return self.s, info

        def step(self, action):
            state, reward, ended, *rest = super().step(action)
            return state, reward + self.bonus * ended, ended, *rest

    env = Cliff()
    env.first = 3
    with pytest.raises(InputError, match="own reset"):
        MDP.from_gymnasium(env)
    assert MDP.from_gymnasium(env, start=3).start[3] == 1
    env.bonus = 10
    with pytest.raises(InputError, match="own step"):
        MDP.from_gymnasium(env, start=3)
