"""Several devices, and several hosts."""

import concurrent.futures
import json
import signal
import socket

import pytest
from numpy.testing import assert_allclose

import jaxrl_value as jv
from tests.support import python

AGENT = "jv.QLearning(total_steps=4000, num_envs=4, epsilon=0.9)"
GRID = {"gamma": [0.9, 0.99]}


@pytest.fixture(scope="module")
def alone():
    agent = jv.QLearning(total_steps=4000, num_envs=4, epsilon=0.9)
    return jv.train(agent, jv.make_env("FrozenLake-v1", is_slippery=False), 5, GRID).q_values(range(16))


SWEEP = f"""
env = jv.make_env("FrozenLake-v1", is_slippery=False)
def stop(run, metrics):
    if metrics["steps"] > 300:
        raise StopIteration
try:
    jv.train({AGENT}, env, 5, {GRID}, out=sys.argv[1], callback=stop, checkpoint_seconds=0)
except StopIteration:
    runs = jv.train({AGENT}, env, 5, {GRID}, out=sys.argv[1])
assert runs.evaluate(2).shape == (10, 2)
print(json.dumps(runs.q_values(range(16)).tolist()))
"""


def test_any_seed_count_spreads_over_virtual_devices(tmp_path, alone):
    code = f"""
import json, sys, jax, jaxrl_value as jv
from jaxrl_value.backend import layout
{SWEEP}
assert {{len(key[0].devices) for key in layout.COMPILED if key[1].__name__ == '_advance'}} == {{3}}

from tests.support import loop_world, small
env = loop_world()
assert jv.train(small("prioritized_dqn", env), env, seeds=4).scores["q_error"].max() < 0.1

agent, runs = jv.DQN(warmup_steps=0), jax.sharding.PartitionSpec("runs")
mesh = jax.make_mesh((3,), ("runs",), axis_types=(jax.sharding.AxisType.Auto,))
own = jax.vmap(lambda key: jv.train_step(agent, env, jv.init(agent, env, key), 5)[1]["updates"])
spread = jax.shard_map(own, mesh=mesh, in_specs=runs, out_specs=runs, check_vma=False)
assert jax.jit(spread)(jax.random.split(jax.random.key(0), 6)).tolist() == [5] * 6
"""
    result = python("-c", code, tmp_path, env={"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu"})
    assert result.returncode == 0, result.stderr
    assert_allclose(json.loads(result.stdout), alone, atol=1e-6)


def on_two_hosts(code, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    code = f"""
import json, os, signal, sys, time, jax, jaxrl_value as jv
jax.distributed.initialize(
    "{address}", 2, int(sys.argv[2]), coordinator_bind_address="{address}", cluster_detection_method="deactivate"
)
{code}
"""
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(pool.map(lambda rank: python("-c", code, folder, rank, env=settings), range(2)))


def test_a_signal_stops_every_host_and_none_leaves_before_the_slowest_has_saved(tmp_path):
    code = """
from jaxrl_value.storage import checkpoints
save, sent = checkpoints.save, []
checkpoints.save = lambda *arguments: (time.sleep(3 * jax.process_index()), save(*arguments))
def send(run, metrics):
    if jax.process_index() == 0 and not sent:
        sent.append(os.kill(os.getpid(), signal.SIGTERM))
jv.train(jv.QLearning(total_steps=5e7), jv.make_env("TwoCell"), 4, out=sys.argv[1], callback=send)
"""
    first, second = on_two_hosts(code, tmp_path)
    assert first.returncode == -signal.SIGTERM and second.returncode != 0
    assert {path.parent.name for path in tmp_path.glob("checkpoints/*/[0-9]*")} == {"00000", "00001"}


def test_two_processes_share_a_sweep(tmp_path, alone):
    code = f"""{SWEEP}
from jaxrl_value.sweeps import hosts
waits, ask, mine = [], hosts._from_each, set()
def note(run, metrics):
    if jax.process_index() == 1 and not mine:
        before = len(waits)
        while len(waits) < before + 3:  # the hosts go on talking while one of them is busy
            time.sleep(0.05)
    mine.add(run)
hosts._from_each = lambda x: (waits.append(x), ask(x))[1]
jv.train({AGENT}, env, 5, {GRID}, callback=note)
assert 0 < len(mine) < 10
"""
    for result in on_two_hosts(code, tmp_path):
        assert result.returncode == 0, result.stderr
        assert_allclose(json.loads(next(x for x in result.stdout.splitlines() if x[:3] == "[[[")), alone, atol=1e-6)
    assert_allclose(jv.load(tmp_path).q_values(range(16)), alone, atol=1e-6)
