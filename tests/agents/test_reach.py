"""`train` refuses a period or a threshold of the caller's that its runs never reach."""

import re

import pytest

import jaxrl_value as jv
from jaxrl_value.experiments.plan import Sweep
from jaxrl_value.storage.folder import Folder
from jaxrl_value.sweeps.training import request
from tests.support import KEY, loop_world


def asked(agent, grid=None, folder=None, env=None):
    return request(agent, env or loop_world(), 1, grid, folder, None, None, "last", None)


@pytest.mark.parametrize(
    "fields, grid, reason",
    [
        ({"target_period": 8_000}, None, "target_period=8000.* 750 updates.*counts gradient updates"),
        ({"target_period": 800}, {"gamma": [0.5, 0.9]}, "target_period=800"),
        ({}, [{"target_period": 900}, {"target_period": 1_200, "gamma": 0.5}], "target_period=900"),
        ({"head": jv.Head(noisy=True, hold=1_500)}, None, "head.hold=1500"),
        ({"n_step": 1_001}, None, "n_step=1001"),
        ({"updates_per_step": 0.001}, None, "before its first update"),
        ({"exploration": jv.EzGreedy(3), "epsilon": jv.Linear(0, 0)}, None, "EzGreedy starts"),
        ({"exploration": jv.EzGreedy(), "epsilon": 0}, {"exploration.mu": [2, 4]}, "compares nothing"),
        ({"epsilon": 0}, {"exploration": [jv.EpsilonGreedy(), jv.EzGreedy()]}, "compares nothing"),
    ],
)
def test_what_no_run_reaches_is_refused(fields, grid, reason):
    with pytest.raises(jv.InputError, match=reason):
        asked(jv.DQN(total_steps=4_000, num_envs=4, **fields), grid)


def test_ez_greedy_needs_an_epsilon():
    with pytest.raises(jv.InputError, match="exploration would have no effect"):
        jv.make_agent("bootstrapped_dqn", loop_world(), exploration=jv.EzGreedy(), epsilon=0)
    asked(jv.Sarsa(exploration=jv.EzGreedy(), epsilon=0), {"epsilon": [0, 0.1]})


def test_trial_runs_and_partly_idle_grids_are_accepted():
    asked(jv.DQN(total_steps=1_010))
    asked(jv.DQN(total_steps=1_010, target_period=700), {"total_steps": [1_010, 9_000]})
    for env in loop_world(), jv.make_env("gymnasium:MountainCar-v0"):
        for name in "dqn", "rainbow", "r2d2", "pqn":
            asked(jv.make_agent(name, env, total_steps=400).replace(name="mine"), env=env)


def test_an_own_loop_may_go_on_and_makes_the_updates_that_the_message_counts():
    env, sizes = loop_world(), {"num_envs": 2, "batch_size": 2, "warmup_steps": 2, "n_step": 4, "updates_per_step": 0.5}
    agent = jv.make_agent("dqn", env, network=jv.MLP(()), total_steps=61, target_period=77, **sizes)
    with pytest.raises(jv.InputError) as error:
        asked(agent)
    _, metrics = jv.train_step(agent, env, jv.init(agent, env, KEY), 30)
    assert metrics["updates"] == int(re.search(r"(\d+) updates", str(error.value))[1])


def test_a_stored_setting_resumes(tmp_path):
    agent, env, folder = jv.DQN(total_steps=2_000, target_period=5_000), loop_world(), Folder(tmp_path)
    folder.write_ledger(folder.admit(Sweep.of(agent, env, 1, None))[0], env)
    asked(agent, folder=folder)
    with pytest.raises(jv.InputError, match="target_period=6000"):
        asked(agent, [{"target_period": 6_000}], folder)
