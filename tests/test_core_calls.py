"""What a caller's own code may pass to the pure core, and what it is told otherwise."""

import jax
import pytest

import jaxrl_value as jv

KEY = jax.random.key(0)
AGENT, ENV = jv.QLearning(num_envs=2), jv.make_env("TwoCell")


def test_the_number_of_steps_may_be_traced():
    state = jv.init(AGENT, ENV, KEY)
    traced, fixed = jax.jit(jv.train_step)(AGENT, ENV, state, 50), jv.train_step(AGENT, ENV, state, 50)
    assert traced[1]["steps"] == 100 and (traced[0].agent.q == fixed[0].agent.q).all()


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda state: jv.init(ENV, AGENT, KEY), "an agent and an environment"),
        (lambda state: jv.init(AGENT, ENV, 7), r"jax.random.key\(7\)"),
        (lambda state: jv.init(jv.PQN(epochs=10**9), ENV, KEY), "epochs"),
        (lambda state: jv.train_step(AGENT, "TwoCell", state), "an agent and an environment"),
        (lambda state: jv.train_step(AGENT, ENV, (state, {})), "not be a tuple"),
        (lambda state: jv.train_step(AGENT.replace(num_envs=3), ENV, state), "num_envs is 3"),
        (lambda state: jv.train_step(AGENT, ENV, state, -1), "steps"),
        (lambda state: jv.evaluate(AGENT, ENV, KEY), "takes a policy"),
    ],
)
def test_a_mistake_names_its_cause(call, cause):
    with pytest.raises(jv.InputError, match=cause):
        call(jv.init(AGENT, ENV, KEY))
