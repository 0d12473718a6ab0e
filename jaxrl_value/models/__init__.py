"""Finite models and their exact solutions."""

from jaxrl_value.models.catalog import MODELS, make_model
from jaxrl_value.models.mdp import MDP
from jaxrl_value.models.solvers import Solution, evaluate_policy, solve

__all__ = ["MDP", "MODELS", "Solution", "evaluate_policy", "make_model", "solve"]
