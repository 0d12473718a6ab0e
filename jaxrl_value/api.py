"""Every name that `import jaxrl_value as jv` offers."""

from jaxrl_value.agents.additions import Addition, Context, Learner, Outputs
from jaxrl_value.agents.base import Agent, AgentState
from jaxrl_value.agents.bootstrapped import BootstrappedDQN
from jaxrl_value.agents.dqn import DQN
from jaxrl_value.agents.pqn import PQN
from jaxrl_value.agents.recipes import make_agent, register_agent
from jaxrl_value.agents.tabular import DoubleQLearning, ExpectedSarsa, QLearning, Sarsa, Tabular
from jaxrl_value.backend.control_flow import when
from jaxrl_value.backend.devices import plain_forms
from jaxrl_value.envs.base import Env
from jaxrl_value.envs.registry import make_env
from jaxrl_value.errors import InputError
from jaxrl_value.loop.core import TrainState, init, train_step
from jaxrl_value.loop.evaluation import evaluate
from jaxrl_value.mdp.model import MDP
from jaxrl_value.networks.heads import Head
from jaxrl_value.networks.memory import GRU, LSTM, Recurrent
from jaxrl_value.networks.policies import Policy
from jaxrl_value.networks.torsos import MLP, ConvNet, NatureCNN
from jaxrl_value.parts import losses, returns
from jaxrl_value.parts.backups import Backup, Double, Greedy, Munchausen
from jaxrl_value.parts.counters import Clock
from jaxrl_value.parts.exploration import EpsilonGreedy, Exploration, EzGreedy
from jaxrl_value.parts.node import static
from jaxrl_value.parts.registry import register
from jaxrl_value.parts.schedules import Linear, PerEpisode, PerVisit, Progress, Schedule, value_at
from jaxrl_value.parts.transition import Batch, Spec, Transition
from jaxrl_value.parts.values import Categorical, Implicit, Quantile, Rescaled, Scalar, Target, Value
from jaxrl_value.replay.ring import PrioritizedReplay, UniformReplay
from jaxrl_value.search.defaults import default_space
from jaxrl_value.search.result import SearchResult
from jaxrl_value.search.tuning import tune
from jaxrl_value.solvers.questions import Solution
from jaxrl_value.solvers.solution import evaluate_policy, solve
from jaxrl_value.storage.own_code import load_policy
from jaxrl_value.sweeps.loading import load
from jaxrl_value.sweeps.report import Report
from jaxrl_value.sweeps.runs import Run, Runs
from jaxrl_value.sweeps.training import train

__all__ = [
    "DQN",
    "GRU",
    "LSTM",
    "MDP",
    "MLP",
    "PQN",
    "Addition",
    "Agent",
    "AgentState",
    "Backup",
    "Batch",
    "BootstrappedDQN",
    "Categorical",
    "Clock",
    "Context",
    "ConvNet",
    "Double",
    "DoubleQLearning",
    "Env",
    "EpsilonGreedy",
    "ExpectedSarsa",
    "Exploration",
    "EzGreedy",
    "Greedy",
    "Head",
    "Implicit",
    "InputError",
    "Learner",
    "Linear",
    "Munchausen",
    "NatureCNN",
    "Outputs",
    "PerEpisode",
    "PerVisit",
    "Policy",
    "PrioritizedReplay",
    "Progress",
    "QLearning",
    "Quantile",
    "Recurrent",
    "Report",
    "Rescaled",
    "Run",
    "Runs",
    "Sarsa",
    "Scalar",
    "Schedule",
    "SearchResult",
    "Solution",
    "Spec",
    "Tabular",
    "Target",
    "TrainState",
    "Transition",
    "UniformReplay",
    "Value",
    "default_space",
    "evaluate",
    "evaluate_policy",
    "init",
    "load",
    "load_policy",
    "losses",
    "make_agent",
    "make_env",
    "plain_forms",
    "register",
    "register_agent",
    "returns",
    "solve",
    "static",
    "train",
    "train_step",
    "tune",
    "value_at",
    "when",
]
