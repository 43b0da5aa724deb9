"""Public names for rollouts, sampled experiences and temporal goals."""

from telicjax.policies.acting import AbstractPolicy, tabulate
from telicjax.policies.distributions import Categorical, Normal
from telicjax.policies.networks import MLPPolicy, RecurrentPolicy
from telicjax.telic.adaptation import AdaptedProposal, adapt_proposal, learn_from_rollouts
from telicjax.telic.automaton import Automaton
from telicjax.telic.conditioned import AutomatonPolicy, TelicStatePolicy
from telicjax.telic.product import TemporalExperiences
from telicjax.telic.rollouts import Rollouts, rollout
from telicjax.telic.sampled import SampledExperiences
from telicjax.telic.temporal import TemporalGoal, avoid, reach
from telicjax.worlds.simulator import Simulator

__all__ = [
    "AbstractPolicy",
    "AdaptedProposal",
    "Automaton",
    "AutomatonPolicy",
    "Categorical",
    "MLPPolicy",
    "Normal",
    "RecurrentPolicy",
    "Rollouts",
    "SampledExperiences",
    "Simulator",
    "TelicStatePolicy",
    "TemporalExperiences",
    "TemporalGoal",
    "adapt_proposal",
    "avoid",
    "learn_from_rollouts",
    "reach",
    "rollout",
    "tabulate",
]
