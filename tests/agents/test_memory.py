"""Agents with memory: when it is reset, what a time limit and a replay see, and that it learns."""

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_value as jv
from jaxrl_value.backend.recurrence import unroll
from jaxrl_value.networks import memory
from tests.support import KEY, loop_world, python, small


class Counting(nn.RNNCellBase):
    """Gives how many steps came before this one, then its inputs."""

    @nn.nowrap
    def initialize_carry(self, key, shape):
        return jnp.zeros((shape[0], 1))

    def __call__(self, count, x):
        return count + 1, jnp.concatenate([count, x], -1)


class Forgetful(Counting):
    def __call__(self, count, x):
        return count + 1, x


class Seen(jv.Addition):
    """Logs how far the count that learning reads is from the observed step."""

    def loss(self, context, batch, outputs):
        return 0.0, {"off": abs(outputs.features[:, 0] - batch.obs[:, 0]).max()}


def clock_world(ends):
    """Observes its step in the episode. An episode takes 3 steps, or 2 if its first action is 1, and each pays 5."""

    def step(key, state, action):
        time, length = state[0] + 1, jnp.where(state[0] == 0, 3 - action, state[1])
        over = time == length
        return jnp.float32(time)[None], (time, length), 5.0, over & ends, over & (not ends)

    return jv.make_env((lambda key: (jnp.zeros(1), (0, 3)), step), num_actions=2, max_steps=9)


COUNTER = {"network": jv.MLP(()), "memory": jv.Recurrent(Counting(), True, True), "num_envs": 4, "epsilon": 1.0}
REPLAYING = {"warmup_steps": 0, "batch_size": 16, "sequence_length": 7, "n_step": 2, "replay": jv.UniformReplay(48)}


def run(agent, env, steps):
    return jax.jit(lambda: jv.train_step(agent, env, jv.init(agent, env, KEY), steps))()


@pytest.mark.parametrize(
    "agent",
    [jv.PQN(**COUNTER, rollout_steps=7, minibatches=2), jv.DQN(**COUNTER, **REPLAYING, burn_in=2)],
    ids=["pqn", "dqn"],
)
def test_a_counting_cell_reads_its_step_in_acting_and_learning(agent):
    env, agent = clock_world(ends=True), agent.replace(additions=Seen())

    def watch(state, _):
        before, obs = state.agent.carry["memory"], state.timestep.obs[:, 0]
        state, metrics = jv.train_step(agent, env, state)
        return state, (obs, before, metrics["off"])

    obs, carry, off = jax.lax.scan(watch, jv.init(agent, env, KEY), length=42)[1]
    assert len(np.unique(obs, axis=1).T) == 4 and obs.max() == 2  # the envs are out of step
    assert_array_equal(carry.hidden[..., 0], obs)
    assert_array_equal(carry.last_action < 0, obs == 0)
    assert_array_equal(carry.last_reward, 5 * (obs > 0))
    assert np.isfinite(off).sum() >= 6 and np.nanmax(off) == 0


class Third(jv.Policy):
    """A user's policy with memory, which takes action 1 on its third step alone."""

    def initial_hidden(self):
        return jnp.int32(0)

    def recur(self, carry, obs):
        return jax.nn.one_hot(jnp.int32(carry.hidden == 2), 2), carry.hidden + 1


def test_evaluation_and_step_carry_a_policys_state():
    def step(key, time, action):
        return jnp.zeros(1), time + 1, action * 10.0**time, time == 3

    env = jv.make_env((lambda key: (jnp.zeros(1), 0), step), num_actions=2)
    assert jv.evaluate(Third(), env, KEY, 3).tolist() == [100] * 3
    carry, actions = None, []
    for time in range(5):
        action, carry = Third().step(carry, np.zeros((2, 1)), first=np.array([False, time == 1]))
        actions.append(action.tolist())
    assert np.transpose(actions).tolist() == [[0, 0, 1, 0, 0], [0, 0, 0, 1, 0]]


def test_replayed_successors_go_on_from_their_own_episode_at_a_time_limit():
    agent = jv.DQN(**COUNTER, **REPLAYING, burn_in=2, gamma=0.5, learning_rate=0.0)
    state = run(agent, clock_world(ends=False), 31)[0].agent
    batch = jax.jit(agent.sample)(state, KEY)
    _, after = jax.jit(lambda policy, batch: policy.batch_features(batch))(agent.policy(state), batch)
    count, obs, acted, reward = after[:, 0], after[:, 1], after[:, 2:4].sum(-1), after[:, 4]
    assert obs.max() == 3 and set(batch.discount.tolist()) == {0.5, 0.25}
    assert_array_equal(obs, batch.next_obs[:, 0])
    assert_array_equal(count, obs)
    assert_allclose([acted, reward], np.broadcast_to([[1], [np.log(6)]], (2, len(obs))), rtol=1e-6)
    assert_array_equal(obs - batch.obs[:, 0], np.where(batch.discount == 0.5, 1, 2))
    assert_array_equal(batch.reward, np.where(batch.discount == 0.5, 5, 7.5))


def test_pqn_values_a_time_limits_successor_with_the_carried_state():
    agent = jv.PQN(**COUNTER, rollout_steps=8, minibatches=1, learning_rate=0.0, trace_decay=0.0, gamma=0.5)
    state = run(agent, clock_world(ends=False), 8)[0].agent
    steps, head = state.rollout, state.learner.params["params"]["actions_0"]
    time = steps.obs + 1
    features = np.concatenate([time, time, np.eye(2)[steps.action], np.full_like(time, np.log(6))], -1)
    assert steps.truncated.any()
    assert_allclose(agent.targets(state), 5 + 0.5 * (features @ head["kernel"] + head["bias"]).max(-1), atol=1e-5)


class Recording(jv.DQN):
    """Keeps the Q-values that it acted on with each step."""

    def update(self, state, key, transition):
        q = self.policy(state).recur(state.carry["memory"], transition.obs)[0]
        return super().update(state, key, transition._replace(extras={"q": q}))

    def init(self, key, spec):
        return super().init(key, spec.with_extras({"q": jnp.zeros(2)}))


@pytest.fixture(scope="module", params=[jv.GRU(8, True, True), jv.LSTM(8)], ids=["gru", "lstm"])
def replayed(request):
    fields = COUNTER | REPLAYING | {"network": jv.MLP((8,)), "memory": request.param}
    agent = Recording(**fields, burn_in=3, learning_rate=0.0, backup=jv.Double())
    state = run(agent, clock_world(ends=False), 31)[0].agent  # the ring of 12 rows has wrapped
    return agent, state, jax.jit(agent.sample)(state, KEY)


def test_replay_from_the_stored_state_gives_the_values_acted_on(replayed):
    agent, state, batch = replayed
    assert (batch.index // 4 + 8 > 12).any() and (batch.sequences.carry.last_action < 0).any()
    assert_allclose(jax.jit(agent.loss)(state.learner.params, state, KEY, batch)[1].q, batch.extras["q"], atol=1e-6)


def test_burn_in_changes_the_state_and_gets_no_gradient(replayed):
    agent, state, batch = replayed
    obs, carry = batch.sequences.burn_in

    def loss(burned, learned):
        given = batch._replace(sequences=batch.sequences._replace(burn_in=(burned, carry), obs=learned))
        return agent.loss(state.learner.params, state, KEY, given)[0]

    both = jax.jit(jax.value_and_grad(loss, (0, 1)))
    (usual, (by_burned, by_learned)), (other, _) = both(obs, batch.sequences.obs), both(obs + 1, batch.sequences.obs)
    assert usual != other and not by_burned.any() and by_learned.any()


def test_the_target_network_runs_its_own_burn_in(replayed):
    agent, state, batch = replayed
    other = optax.tree.scale(2.0, state.learner.params)
    target = jax.jit(lambda state: agent.target(state, KEY, batch, jnp.zeros((len(batch.action), 2))).prediction)
    assert_array_equal(target(state), target(state.replace(learner=state.learner.replace(params=other))))
    assert not np.allclose(target(state), target(state.replace(target=other)))


def test_a_cell_that_ignores_its_state_gives_the_plain_targets():
    env = loop_world(legal=np.array([[True, True], [True, True], [True, False]]))
    fields = {"network": jv.MLP((8,)), "num_envs": 4, "epsilon": 1.0, "learning_rate": 0.0}
    agents = [jv.PQN(**fields, rollout_steps=9, minibatches=1, memory=cell) for cell in (None, Forgetful())]
    assert_allclose(*(agent.targets(run(agent, env, 9)[0].agent) for agent in agents), atol=1e-6)

    agent = jv.DQN(**fields, **REPLAYING, memory=Forgetful(), backup=jv.Munchausen())
    plain = agent.replace(memory=None)
    state = run(agent, env, 20)[0].agent
    batch = jax.jit(agent.sample)(state, KEY)
    errors = [jax.jit(x.loss)(state.learner.params, state, KEY, batch)[1].priority for x in (agent, plain)]
    assert_allclose(*errors, atol=1e-5)


def test_a_sequences_priority_mixes_its_largest_and_mean_error():
    fields = REPLAYING | {"replay": jv.PrioritizedReplay(48, alpha=1.0), "batch_size": 1}
    agent = jv.DQN(**COUNTER | {"num_envs": 1}, **fields, learning_rate=0.0, priority_mix=0.75)
    state = run(agent, clock_world(ends=True), agent.window)[0].agent  # one sequence, and one update
    errors = jax.jit(lambda: agent.loss(state.learner.params, state, KEY, agent.sample(state, KEY))[1].priority)()
    assert state.ring.priorities.tree[0].sum() == pytest.approx(
        float(0.75 * errors.max() + 0.25 * errors.mean()), rel=1e-4
    )


def test_the_ring_does_not_grow_with_the_sequences():
    spec, agent = jv.Spec.of(jnp.zeros(3), 2), jv.DQN(memory=jv.GRU(8))
    rings = [jax.eval_shape(lambda n=n: agent.replace(sequence_length=n).init(KEY, spec).ring) for n in (4, 400)]
    assert jax.tree.leaves(rings[0]) == jax.tree.leaves(rings[1])


@pytest.mark.parametrize("cell, theirs, gates", [(memory._gru, nn.GRUCell, "zrn"), (memory._lstm, nn.LSTMCell, "fiog")])
def test_the_cells_equal_flaxs_with_their_gradients(cell, theirs, gates):
    x, kernel = jax.random.normal(KEY, (2, 5, 3, 4)), jax.random.normal(KEY, (4, 4 * len(gates)))
    first, blank = jnp.zeros((5, 3), bool).at[2, 1].set(True), (jnp.zeros((3, 4)),) * (len(gates) - 2)

    def ours(kernel, x):
        return unroll(cell, kernel, blank, jnp.tile(x, len(gates)), first)[0]

    def flaxs(kernel, x):
        params = {f"i{name}": {"kernel": jnp.eye(4), "bias": jnp.zeros(4)} for name in gates}
        params |= {
            f"h{n}": {"kernel": k, "bias": jnp.zeros(4)}
            for n, k in zip(gates, jnp.split(kernel, len(gates), 1), strict=True)
        }

        def step(carry, given):
            carry = jax.tree.map(lambda h: jnp.where(given[1][:, None], 0, h), carry)
            return theirs(4).apply({"params": params}, carry, given[0])

        return jax.lax.scan(step, blank if len(blank) > 1 else blank[0], (x, first))[1]

    def measured(f):
        return jax.jit(jax.value_and_grad(lambda *given: (f(*given) * x[1]).sum(), (0, 1)))(kernel, x[0])

    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), measured(ours), measured(flaxs))


class Corridor(gymnasium.Env):
    """A cue, two steps of corridor, then a choice that pays ±1. Action 2 is never legal."""

    observation_space = gymnasium.spaces.Dict(cue=gymnasium.spaces.Box(-1, 1, (1,)), at=gymnasium.spaces.Discrete(5))
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.at = self.np_random.integers(2), 0
        return {"cue": np.float32([2 * self.cue - 1]), "at": 0}, {"action_mask": [1, 1, 0]}

    def step(self, action):
        assert action != 2
        self.at += 1
        reward = (self.at == 4) * (1.0 if action == self.cue else -1.0)
        return {"cue": np.float32([0]), "at": self.at}, reward, self.at == 4, False, {"action_mask": [1, 1, 0]}


def corridor():
    def reset(key):
        cue = jax.random.randint(key, (), 0, 2)
        return jnp.float32([2 * cue - 1, 0]), (cue, 0)

    def step(key, state, action):
        cue, at = state[0], state[1] + 1
        return jnp.float32([0, at]), (cue, at), (at == 4) * jnp.where(action == cue, 1.0, -1.0), at == 4

    return jv.make_env((reset, step), num_actions=2)


SMALL = {"network": jv.MLP((16,)), "total_steps": 12_000, "num_envs": 8}


def test_a_cue_is_remembered_only_with_memory():
    env = corridor()
    agent = jv.make_agent("pqn_rnn", env, **SMALL, rollout_steps=8, minibatches=2)
    runs = jv.train(agent, env, grid={"memory": [nn.GRUCell(8), None]}, eval_episodes=512, eval_points=1)
    assert runs[0].score == 1 and abs(runs[1].score) < 0.2


def test_r2d2_remembers_on_the_host_and_its_policy_saves_and_plays(tmp_path):
    env = jv.make_env(Corridor)
    fields = SMALL | {"total_steps": 4_000, "sequence_length": 8, "burn_in": 2, "n_step": 2, "memory.size": 16}
    runs = jv.train(jv.make_agent("r2d2", env, **fields), env, out=tmp_path / "runs", eval_episodes=32, eval_points=1)
    assert runs[0].score == 1
    jv.load(tmp_path / "runs")[0].save(tmp_path / "policy.npz")
    policy, game = jv.load_policy(tmp_path / "policy.npz"), Corridor()
    for seed in range(4):
        (obs, info), carry, reward = game.reset(seed=seed), None, None
        for _ in range(4):
            action, carry = policy.step(carry, obs, reward, info["action_mask"])
            obs, reward, *_, info = game.step(action)
        assert reward == 1
    for call in lambda: policy(obs, True), lambda: policy.q_values(obs), lambda: runs.q_values([obs]):
        with pytest.raises(jv.InputError, match=r"has memory.*policy\.step"):
            call()
    with pytest.raises(jv.InputError, match="last reward"):
        policy.step(carry, obs, mask=True)


def test_r2d2_learns_the_known_values_through_time_limits():
    env = loop_world()
    agent = small(
        "r2d2", env, n_step=1, batch_size=8, sequence_length=6, burn_in=1, total_steps=16_000, memory=jv.GRU(16)
    )
    runs = jv.train(agent, env, eval_points=1)
    policy, truth = runs[0].policy, jv.solve(env.mdp, 0.8).q
    assert_allclose(policy.recur(policy.initial_carry(2), np.arange(2))[0], truth[:2], atol=0.1)
    with pytest.raises(jv.InputError, match="memory"):
        runs.against_exact()


@pytest.mark.parametrize("value", [jv.Categorical(5), jv.Quantile(3), jv.Implicit(3)], ids=lambda x: type(x).__name__)
@pytest.mark.parametrize("kind", [jv.DQN, jv.PQN])
def test_memory_goes_with_every_value_and_head(kind, value):
    env, agent = loop_world(), kind(memory=jv.LSTM(4), value=value, head=jv.Head(True, True, (4,), 2), num_envs=32)
    state = jax.eval_shape(lambda: jv.init(agent, env, KEY))
    after = jax.eval_shape(lambda state: jv.train_step(agent, env, state)[0], state)
    assert jax.tree.leaves(after) == jax.tree.leaves(state)


@pytest.mark.parametrize(
    "name, fields, message",
    [
        ("r2d2", {"burn_in": 8, "sequence_length": 8}, r"burn_in \(8\) is part of sequence_length \(8\)"),
        ("r2d2", {"replay.capacity": 100, "sequence_length": 40}, r"replay.capacity \(100\).*sequence_length \(40"),
        ("pqn_rnn", {"num_envs": 6, "minibatches": 4}, "must divide num_envs"),
        ("pqn", {"memory": nn.Dense(3)}, "recurrent cell"),
        ("bootstrapped_dqn", {"memory": jv.GRU()}, "ensemble"),
    ],
)
def test_sizes_that_contradict_each_other_are_refused(name, fields, message):
    with pytest.raises(jv.InputError, match=message):
        jv.make_agent(name, loop_world(), **fields)


def test_rescaling_is_the_papers_and_inverts():
    x, value = jnp.array([-1e4, -3.0, 0.0, 1e-4, 8.0, 1e5]), jv.Rescaled()
    assert_allclose(value.squash(x[[1, 4],]), [-1.003, 2.008], rtol=1e-6)
    assert_allclose(value.mean(value.squash(x)[:, None]), x, rtol=1e-5)


def test_a_policy_with_a_flax_cell_reloads_as_that_cell(tmp_path):
    env, agent = loop_world(), jv.PQN(network=jv.MLP(()), memory=nn.MGUCell(4), num_envs=32)
    policy = jax.jit(lambda: agent.policy(agent.init(KEY, env.spec)))()
    policy.save(file := tmp_path / "policy.npz")
    assert_array_equal(*(x.step(None, 1)[1].hidden for x in (policy, jv.load_policy(file))))
    with pytest.raises(jv.InputError, match="not the network that was trained"):
        jv.load_policy(file, agent=agent.replace(memory=nn.MGUCell(4, activation_fn=nn.relu)), env=env)


def test_many_seeds_of_a_cell_with_orthogonal_weights_do_not_hang():
    code = """
import flax.linen as nn, jaxrl_value as jv
agent = jv.PQN(network=jv.MLP(()), memory=nn.GRUCell(64), num_envs=2, minibatches=1, rollout_steps=4, total_steps=8)
print(len(jv.train(agent, jv.make_env("TwoCell"), seeds=64)))
"""
    assert python("-c", code).stdout == "64\n"
