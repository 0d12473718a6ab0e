"""Finite models and their exact solutions."""

from jaxrl_value.models.catalog import MODELS, make_model
from jaxrl_value.models.mdp import MDP

__all__ = ["MDP", "MODELS", "make_model"]
