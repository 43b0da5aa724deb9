"""Public names for rollouts, sampled experiences and temporal goals."""

from telicjax.policies.acting import AbstractPolicy, tabulate
from telicjax.policies.distributions import Categorical, Normal
from telicjax.policies.networks import MLPPolicy, RecurrentPolicy
from telicjax.telic.rollouts import Rollouts, rollout
from telicjax.worlds.simulator import Simulator

__all__ = [
    "AbstractPolicy",
    "Categorical",
    "MLPPolicy",
    "Normal",
    "RecurrentPolicy",
    "Rollouts",
    "Simulator",
    "rollout",
    "tabulate",
]
