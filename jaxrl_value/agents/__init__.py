"""Agents: frozen pytrees of settings whose `init`, `act` and `update` never see an environment."""
