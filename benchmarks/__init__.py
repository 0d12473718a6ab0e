"""Times jaxrl_value beside plain JAX and other libraries on the same work: `python -m benchmarks --help`."""
