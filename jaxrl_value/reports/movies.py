"""A greedy episode as a GIF."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxrl_value.envs.base import Env, TimeStep
from jaxrl_value.envs.host import HostEnv
from jaxrl_value.envs.wrappers import ObservationWrapper
from jaxrl_value.networks.policies import Policy

_SIDE = 320  # pixels


def write_gif(policy: Policy, env: Env, path: str | os.PathLike[str], seed: int, frames: int) -> tuple[int, float]:
    """Play one episode, for at most `frames` steps. Returns the steps taken and the reward gained."""
    from PIL import Image

    policy.check_suits(env.spec)
    timesteps, rewards = zip(*itertools.islice(_episode(policy, env, seed), frames + 1), strict=True)
    images = []
    for picture in map(_painter(env, timesteps), timesteps):
        scale = max(_SIDE // max(picture.shape[:2]), 1)
        images.append(Image.fromarray(picture.repeat(scale, 0).repeat(scale, 1)))
    pause = 250 if env.spec.num_states and len(timesteps) < 120 else 60
    images[0].save(path, "GIF", save_all=True, append_images=images[1:], duration=pause, loop=0)
    return len(timesteps) - 1, float(sum(rewards))


def _episode(policy: Policy, env: Env, seed: int) -> Iterator[tuple[TimeStep, float]]:
    keys = (jax.random.fold_in(jax.random.key(seed), i) for i in itertools.count())
    with contextlib.ExitStack() as held:
        link = held.enter_context(env.open(1, seed)) if isinstance(env, HostEnv) else None
        timestep, step = link.timestep if link else env.reset(next(keys), 1), jax.jit(type(env).step)
        act, carry = jax.jit(Policy.act), policy.initial_carry(1)
        yield _first(timestep), 0.0
        for _ in itertools.islice(itertools.count(), env.spec.max_steps):
            action, carry = act(policy, carry, timestep.obs, timestep.mask)
            outcome = link.episodes.step(np.asarray(action)) if link else step(env, next(keys), timestep, action)
            timestep, reward, terminated, truncated, *_ = outcome
            carry = carry and carry._replace(last_reward=np.float32(reward))
            yield _first(timestep), float(reward[0])
            if terminated[0] or truncated[0]:
                return


def _first(timestep: TimeStep) -> TimeStep:
    return jax.tree.map(lambda x: x[0] if x.ndim else x, timestep)


def _painter(env: Env, timesteps: tuple[TimeStep, ...]) -> Callable[[TimeStep], np.ndarray]:
    """A finite model's map, the screen, a classic control task's picture, or else the observation as bars."""
    if isinstance(env, ObservationWrapper):
        paint = _painter(env.inner.replace(origin=env.origin), tuple(timestep.state for timestep in timesteps))
        return lambda timestep: paint(timestep.state)
    if mdp := env.model:
        from jaxrl_value.reports.solution_plots import draw_state

        return lambda timestep: draw_state(mdp, int(timestep.obs))
    if shape := _SHAPES.get(env.name.removeprefix("gymnasium:")):
        return lambda timestep: _sketch(shape(np.atleast_2d(timestep.obs)[-1]))
    screen = int(np.argmax([leaf.ndim for leaf in env.spec.leaves]))
    if env.spec.leaves[screen].ndim >= 2:
        return lambda timestep: _screen(np.asarray(jax.tree.leaves(timestep.obs)[screen]), env.spec.frame_stack)
    reach = np.max([np.abs(_flat(timestep)) for timestep in timesteps], 0) + 1e-9
    x = np.linspace(-1, 1, len(reach) + 2)[1:-1]
    return lambda timestep: _sketch(
        [[(at, 0), (at, 0.9 * y)] for at, y in zip(x, _flat(timestep) / reach, strict=True)]
    )


def _flat(timestep: TimeStep) -> np.ndarray:
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(timestep.obs)]).astype(float)


def _screen(obs: np.ndarray, frame_stack: int) -> np.ndarray:
    """Grey and colour images as they are; otherwise a colour for each channel."""
    import matplotlib

    obs = np.atleast_3d(obs[-1] if frame_stack > 1 else obs)
    obs = obs.reshape(*obs.shape[:2], -1)
    level = (
        obs / 255 if obs.dtype == np.uint8 else np.abs(obs.astype(float)) / max(np.abs(obs.astype(float)).max(), 1e-9)
    )
    colours = {1: np.ones((1, 3)), 3: np.eye(3)}.get(obs.shape[2])
    if colours is None:
        colours = np.resize(matplotlib.color_sequences["tab10"], (obs.shape[2], 3))
    return (255 * np.clip(level @ colours, 0, 1)).astype(np.uint8)


def _sketch(strokes: list[Any]) -> np.ndarray:
    """Lines through points in [-1, 1]²."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (_SIDE, _SIDE), "white")
    for i, stroke in enumerate(strokes):
        points = [((1 + x) * _SIDE / 2, (1 - y) * _SIDE / 2) for x, y in stroke]
        ImageDraw.Draw(image).line(points, ("grey", "steelblue", "darkorange")[i % 3], 3 + 5 * (i > 0), "curve")
    return np.asarray(image)


def _cart_pole(obs: np.ndarray) -> list[Any]:
    x, tilt = obs[0] / 2.7, obs[2]
    pole = [(x, -0.4), (x + 0.8 * np.sin(tilt), -0.4 + 0.8 * np.cos(tilt))]
    return [[(-1, -0.44), (1, -0.44)], [(x - 0.14, -0.4), (x + 0.14, -0.4)], pole]


def _acrobot(obs: np.ndarray) -> list[Any]:
    upper = np.arctan2(obs[1], obs[0])
    elbow, forearm = (0.45 * np.array([np.sin(a), -np.cos(a)]) for a in (upper, upper + np.arctan2(obs[3], obs[2])))
    return [[(-1, 0.45), (1, 0.45)], [(0, 0), elbow], [elbow, elbow + forearm]]


def _mountain_car(obs: np.ndarray) -> list[Any]:
    def hill(xs: Any, lift: float = 0.0) -> list[Any]:
        return [((x + 0.3) / 0.95, 0.5 * np.sin(3 * x) + lift) for x in xs]

    return [
        hill(np.linspace(-1.2, 0.6, 60)),
        hill(obs[0] + np.array([-0.04, 0.04]), 0.05),
        hill([0.5]) + hill([0.5], 0.2),
    ]


_SHAPES = {"CartPole-v1": _cart_pole, "Acrobot-v1": _acrobot, "MountainCar-v0": _mountain_car}
