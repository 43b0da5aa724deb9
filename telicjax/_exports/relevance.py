from telicjax.relevance.frontier import frontier
from telicjax.relevance.inverse import best_utility, least_information
from telicjax.relevance.measures import PolicyInformation, lagrangian, policy_information, policy_values
from telicjax.relevance.one_step import OneStepFrontier, one_step_frontier
from telicjax.relevance.optimal import OptimalValues, optimal_values
from telicjax.relevance.relevant_information import relevant_information
from telicjax.relevance.solution import RelevantInformation
from telicjax.relevance.transitions import GoalTransitions, goal_transitions, subgoals
from telicjax.worlds.tasks import TaskFamily

__all__ = [
    "GoalTransitions",
    "OneStepFrontier",
    "OptimalValues",
    "PolicyInformation",
    "RelevantInformation",
    "TaskFamily",
    "best_utility",
    "frontier",
    "goal_transitions",
    "lagrangian",
    "least_information",
    "one_step_frontier",
    "optimal_values",
    "policy_information",
    "policy_values",
    "relevant_information",
    "subgoals",
]
