"""telicjax: what a goal costs in information."""

from telicjax.behavior.checks.confusion import ModelRecovery, recover_models
from telicjax.behavior.checks.latents import trial_latents
from telicjax.behavior.checks.precision import ParameterErrors, parameter_errors
from telicjax.behavior.checks.predictions import PredictiveCurves, predictive_curves
from telicjax.behavior.cohorts.cohort import Cohort
from telicjax.behavior.cohorts.estimates import CohortEstimates
from telicjax.behavior.cohorts.intervals import mean_interval
from telicjax.behavior.goals.inference import InferredGoal, infer_goal
from telicjax.behavior.goals.policies import goal_policy, policy_log_probs
from telicjax.behavior.goals.trade_off import TradeOffFit, fit_trade_off
from telicjax.behavior.learners.comparison import Comparison, Recovery, compare_models, recover_parameters
from telicjax.behavior.learners.fitting import ModelFit, fit_model
from telicjax.behavior.learners.likelihood import choice_log_probs
from telicjax.behavior.learners.models import (
    AbstractLearner,
    QLearner,
    TelicLearner,
    WinStayLoseShift,
    parameter,
)
from telicjax.behavior.learners.rivals import DualRateQLearner, KalmanLearner
from telicjax.behavior.learners.simulation import replay_task, simulate_choices
from telicjax.behavior.measures.complexity import PolicyComplexity, policy_complexity
from telicjax.behavior.measures.estimates import Interval, bootstrap_interval, estimate_information
from telicjax.behavior.measures.progress import TelicProgress, subject_means, telic_progress
from telicjax.behavior.population.fitting import fit_population
from telicjax.behavior.population.priors import Prior
from telicjax.behavior.population.result import PopulationFit
from telicjax.bottleneck.clusters import EfficiencyCurve, GoalClusters, SampledClusters
from telicjax.bottleneck.goals import cluster_goals, efficiency_curve
from telicjax.bottleneck.multivariate import MultivariateBottleneck, multivariate_bottleneck
from telicjax.bottleneck.plain import Bottleneck, bottleneck_curve, information_bottleneck
from telicjax.core.information import bits, entropy, kl, mutual_information
from telicjax.core.status import AbstractResult, Status
from telicjax.io.results import load_results, save_results
from telicjax.io.tables.delimited import read_table
from telicjax.io.tables.joints import Joint, read_joint
from telicjax.mdp.optimal import OptimalValues, optimal_values
from telicjax.numerics.minimize import Minimum, minimize
from telicjax.policies.acting import tabulate
from telicjax.policies.base import AbstractPolicy
from telicjax.policies.distributions import Categorical, Normal
from telicjax.policies.gaussian import GaussianPolicy
from telicjax.policies.networks import MLPPolicy, RecurrentPolicy
from telicjax.policies.rollouts import rollout
from telicjax.policies.stepwise import StepPolicy
from telicjax.policies.storage import load_policy, save_policy
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.frontier import frontier
from telicjax.relevance.goal_transitions import GoalTransitions, goal_transitions, subgoals
from telicjax.relevance.inverse import best_utility, least_information
from telicjax.relevance.learned.learning import learn_relevant_information
from telicjax.relevance.learned.result import LearnedInformation
from telicjax.relevance.measures import (
    PolicyInformation,
    lagrangian,
    policy_information,
    policy_values,
    policy_visits,
)
from telicjax.relevance.one_step import OneStepFrontier, one_step_frontier
from telicjax.relevance.relevant_information import relevant_information
from telicjax.relevance.sampled.information import SampledInformation
from telicjax.relevance.sampled.transitions import SampledTransitions
from telicjax.relevance.solution import RelevantInformation
from telicjax.sweeps.hosts import join_hosts
from telicjax.sweeps.run import sweep
from telicjax.telic.conditioned import TelicStatePolicy
from telicjax.telic.control.controllability import make_controllable, reachable_states
from telicjax.telic.control.policy_search import (
    BestPolicy,
    NearestPolicy,
    best_policy,
    goal_complexity_curve,
    granularity_complexity_curve,
    nearest_policy,
)
from telicjax.telic.control.reachability import Reachability, Reason
from telicjax.telic.control.waypoints import Waypoints, place_waypoints
from telicjax.telic.experiences.arrival import arrival_experiences
from telicjax.telic.experiences.base import AbstractExperiences
from telicjax.telic.experiences.causal import CausalExperiences
from telicjax.telic.experiences.closed_form import BanditExperiences, WalkExperiences
from telicjax.telic.experiences.finite import FiniteExperiences
from telicjax.telic.experiences.markov import MarkovExperiences
from telicjax.telic.experiences.sampled import SampledExperiences
from telicjax.telic.experiences.temporal import TemporalExperiences
from telicjax.telic.goals import Goal, MappedExperiences
from telicjax.telic.learning.actor_critic.report import TrainedPolicy
from telicjax.telic.learning.adaptation import AdaptedProposal, adapt_proposal
from telicjax.telic.learning.from_rollouts import learn_from_rollouts
from telicjax.telic.learning.goal_design import LearnedGoal, learn_goal
from telicjax.telic.learning.gradient import LearnedPolicy, learn_policy
from telicjax.telic.projection.project import Projection, project, telic_distance
from telicjax.telic.representation import Representation
from telicjax.telic.state import TelicState
from telicjax.telic.temporal.automaton import Automaton
from telicjax.telic.temporal.goals import TemporalGoal, avoid, reach
from telicjax.telic.temporal.policy import AutomatonPolicy
from telicjax.transfer.options import Options, cluster_policies, subgoal_options
from telicjax.transfer.practice import learn_to_arrive
from telicjax.worlds.bandit import Bandit
from telicjax.worlds.environment import Environment
from telicjax.worlds.episodes import Episodes
from telicjax.worlds.families.point_mass import point_mass
from telicjax.worlds.families.xland import xland_tasks
from telicjax.worlds.gaussian_walk import GaussianWalk, gaussian_log_mass
from telicjax.worlds.graphs import StateGraph, read_graph
from telicjax.worlds.grid import GridWorld
from telicjax.worlds.layouts import grid_layouts
from telicjax.worlds.observed import implied_actions
from telicjax.worlds.rollouts import Rollouts
from telicjax.worlds.simulated_tasks import SimulatedTasks
from telicjax.worlds.simulator import Simulator
from telicjax.worlds.tasks import TaskFamily
from telicjax.worlds.trial_table import TrialTable

__all__ = [
    "AbstractExperiences",
    "AbstractLearner",
    "AbstractPolicy",
    "AbstractResult",
    "AdaptedProposal",
    "Automaton",
    "AutomatonPolicy",
    "Bandit",
    "BanditExperiences",
    "BestPolicy",
    "Bottleneck",
    "Categorical",
    "CausalExperiences",
    "Cohort",
    "CohortEstimates",
    "Comparison",
    "DualRateQLearner",
    "EfficiencyCurve",
    "Environment",
    "Episodes",
    "FiniteExperiences",
    "GaussianPolicy",
    "GaussianWalk",
    "Goal",
    "GoalClusters",
    "GoalTransitions",
    "GridWorld",
    "InferredGoal",
    "Interval",
    "Joint",
    "KalmanLearner",
    "LearnedGoal",
    "LearnedInformation",
    "LearnedPolicy",
    "MLPPolicy",
    "MappedExperiences",
    "MarkovExperiences",
    "Minimum",
    "ModelFit",
    "ModelRecovery",
    "MultivariateBottleneck",
    "NearestPolicy",
    "Normal",
    "OneStepFrontier",
    "OptimalValues",
    "Options",
    "ParameterErrors",
    "PolicyComplexity",
    "PolicyInformation",
    "PopulationFit",
    "PredictiveCurves",
    "Prior",
    "Projection",
    "QLearner",
    "Reachability",
    "Reason",
    "Recovery",
    "RecurrentPolicy",
    "RelevantInformation",
    "Representation",
    "Rollouts",
    "SampledClusters",
    "SampledExperiences",
    "SampledInformation",
    "SampledTransitions",
    "SimulatedTasks",
    "Simulator",
    "StateGraph",
    "Status",
    "StepPolicy",
    "TabularPolicy",
    "TaskFamily",
    "TelicLearner",
    "TelicProgress",
    "TelicState",
    "TelicStatePolicy",
    "TemporalExperiences",
    "TemporalGoal",
    "TradeOffFit",
    "TrainedPolicy",
    "TrialTable",
    "WalkExperiences",
    "Waypoints",
    "WinStayLoseShift",
    "adapt_proposal",
    "arrival_experiences",
    "avoid",
    "best_policy",
    "best_utility",
    "bits",
    "bootstrap_interval",
    "bottleneck_curve",
    "choice_log_probs",
    "cluster_goals",
    "cluster_policies",
    "compare_models",
    "efficiency_curve",
    "entropy",
    "estimate_information",
    "fit_model",
    "fit_population",
    "fit_trade_off",
    "frontier",
    "gaussian_log_mass",
    "goal_complexity_curve",
    "goal_policy",
    "goal_transitions",
    "granularity_complexity_curve",
    "grid_layouts",
    "implied_actions",
    "infer_goal",
    "information_bottleneck",
    "join_hosts",
    "kl",
    "lagrangian",
    "learn_from_rollouts",
    "learn_goal",
    "learn_policy",
    "learn_relevant_information",
    "learn_to_arrive",
    "least_information",
    "load_policy",
    "load_results",
    "make_controllable",
    "mean_interval",
    "minimize",
    "multivariate_bottleneck",
    "mutual_information",
    "nearest_policy",
    "one_step_frontier",
    "optimal_values",
    "parameter",
    "parameter_errors",
    "place_waypoints",
    "point_mass",
    "policy_complexity",
    "policy_information",
    "policy_log_probs",
    "policy_values",
    "policy_visits",
    "predictive_curves",
    "project",
    "reach",
    "reachable_states",
    "read_graph",
    "read_joint",
    "read_table",
    "recover_models",
    "recover_parameters",
    "relevant_information",
    "replay_task",
    "rollout",
    "save_policy",
    "save_results",
    "simulate_choices",
    "subgoal_options",
    "subgoals",
    "subject_means",
    "sweep",
    "tabulate",
    "telic_distance",
    "telic_progress",
    "trial_latents",
    "xland_tasks",
]
