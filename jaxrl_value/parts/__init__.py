"""The equations and the types that all else shares. They know nothing of agents or environments."""
