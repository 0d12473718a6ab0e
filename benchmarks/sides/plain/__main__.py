from benchmarks.sides.plain.dqn import dqn
from benchmarks.sides.plain.pqn import pqn
from benchmarks.sides.plain.tabular import tabular
from benchmarks.worker import serve

serve(["jax", "flax", "optax", "gymnax"], tabular=tabular, dqn=dqn, pqn=pqn)
