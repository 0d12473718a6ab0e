from benchmarks.sides.plain.dqn import dqn
from benchmarks.sides.plain.pqn import pqn
from benchmarks.sides.plain.pqn_rnn import pqn_rnn
from benchmarks.sides.plain.scalar import table
from benchmarks.sides.plain.tabular import tabular
from benchmarks.worker import serve

serve(["jax", "flax", "optax", "gymnax"], tabular=tabular, table=table, dqn=dqn, pqn=pqn, pqn_rnn=pqn_rnn)
