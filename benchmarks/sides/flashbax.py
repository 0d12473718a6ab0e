"""flashbax's prioritized flat buffer. Its virtualenv needs `flashbax`."""

import flashbax
import jax.numpy as jnp

from benchmarks.sides.replay_loop import replay_trial
from benchmarks.worker import Settings, Trial, serve


def replay(s: Settings) -> Trial:
    buffer = flashbax.make_prioritised_flat_buffer(s.capacity, s.batch_size, s.batch_size, add_batch_size=s.num_envs)
    return replay_trial(
        s,
        buffer.init((jnp.zeros(s.obs_size), jnp.int32(0), jnp.float32(0), jnp.bool_(False))),
        lambda ring, obs, _, *rest: buffer.add(ring, (obs, *rest)),
        buffer.sample,
        lambda ring, batch, errors: buffer.set_priorities(ring, batch.indices, errors),
    )


if __name__ == "__main__":
    serve(["flashbax", "jax"], replay=replay)
