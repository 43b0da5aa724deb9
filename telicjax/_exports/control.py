"""Goals, representations, policy families and controllability."""

from telicjax.policies.gaussian import GaussianPolicy
from telicjax.telic.closed_form import BanditExperiences, WalkExperiences
from telicjax.telic.controllability import Reachability, Reason, make_controllable, reachable_states
from telicjax.telic.goal_design import LearnedGoal, learn_goal
from telicjax.telic.goals import Goal, MappedExperiences
from telicjax.telic.policy_search import (
    BestPolicy,
    NearestPolicy,
    best_policy,
    goal_complexity_curve,
    granularity_complexity_curve,
    nearest_policy,
)
from telicjax.telic.representation import Representation
from telicjax.telic.waypoints import Waypoints, place_waypoints
from telicjax.worlds.bandit import Bandit
from telicjax.worlds.gaussian_walk import GaussianWalk, gaussian_log_mass

__all__ = [
    "Bandit",
    "BanditExperiences",
    "BestPolicy",
    "GaussianPolicy",
    "GaussianWalk",
    "Goal",
    "LearnedGoal",
    "MappedExperiences",
    "NearestPolicy",
    "Reachability",
    "Reason",
    "Representation",
    "WalkExperiences",
    "Waypoints",
    "best_policy",
    "gaussian_log_mass",
    "goal_complexity_curve",
    "granularity_complexity_curve",
    "learn_goal",
    "make_controllable",
    "nearest_policy",
    "place_waypoints",
    "reachable_states",
]
