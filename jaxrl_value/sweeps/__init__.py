"""Many runs at once: planning, running, storing and reporting them."""
