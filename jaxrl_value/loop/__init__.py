"""The one training loop and greedy evaluation, for environments in JAX and on the host."""
