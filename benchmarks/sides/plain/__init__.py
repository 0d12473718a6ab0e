"""The baseline: each algorithm as a user would write it by hand, on gymnax, flax and optax."""
