"""Drive an agent from your own loop, through init, act and update alone."""

import gymnasium
import jax
import numpy as np

import jaxrl_value as jv

env = gymnasium.make("FrozenLake-v1", is_slippery=False)
obs, _ = env.reset(seed=0)
agent = jv.DQN(network=jv.MLP((32,)), gamma=0.9, epsilon=jv.Linear(1, 0.2), target_period=50, total_steps=8_000)
state = agent.init(jax.random.key(0), jv.Spec.of(obs, num_actions=4, num_states=16))
act, update = jax.jit(agent.act), jax.jit(agent.update, donate_argnums=0)  # donating saves a copy of the ring

for for_act, for_update in jax.random.split(jax.random.key(1), (agent.total_steps, 2)):
    action = int(act(state, for_act, np.array([obs]))[0])
    next_obs, reward, terminated, truncated, _ = env.step(action)
    step = obs, action, float(reward), next_obs, terminated, truncated
    state, info = update(state, for_update, jv.Transition(*(np.array([x]) for x in step)))  # an axis for the envs
    obs = env.reset()[0] if terminated or truncated else next_obs

print(f"V(start) = {agent.policy(state).q_values(0).max():.2f}; the truth is {0.9**5:.2f}")
