"""Goals, representations, policy families and controllability."""

from telicjax.policies.gaussian import GaussianPolicy
from telicjax.telic.closed_form import BanditExperiences, WalkExperiences
from telicjax.telic.goals import Goal, MappedExperiences
from telicjax.telic.representation import Representation
from telicjax.worlds.bandit import Bandit
from telicjax.worlds.gaussian_walk import GaussianWalk, gaussian_log_mass

__all__ = [
    "Bandit",
    "BanditExperiences",
    "GaussianPolicy",
    "GaussianWalk",
    "Goal",
    "MappedExperiences",
    "Representation",
    "WalkExperiences",
    "gaussian_log_mass",
]
