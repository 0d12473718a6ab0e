"""Training and scoring many runs at once, on every core, device and host."""
