from telicjax.behavior.comparison import Comparison, Recovery, compare_models, recover_parameters
from telicjax.behavior.complexity import PolicyComplexity, policy_complexity
from telicjax.behavior.estimates import Interval, bootstrap_interval, estimate_information
from telicjax.behavior.fitting import ModelFit, fit_model
from telicjax.behavior.inference import InferredGoal, goal_policy, infer_goal, policy_log_probs
from telicjax.behavior.learners import AbstractLearner, QLearner, TelicLearner, WinStayLoseShift, parameter
from telicjax.behavior.likelihood import choice_log_probs, simulate_choices
from telicjax.behavior.progress import TelicProgress, subject_means, telic_progress
from telicjax.behavior.trade_off import TradeOffFit, fit_trade_off
from telicjax.core.minimize import Minimum, minimize
from telicjax.io.tables import read_table
from telicjax.worlds.episodes import Episodes
from telicjax.worlds.layouts import grid_layouts, implied_actions

__all__ = [
    "AbstractLearner",
    "Comparison",
    "Episodes",
    "InferredGoal",
    "Interval",
    "Minimum",
    "ModelFit",
    "PolicyComplexity",
    "QLearner",
    "Recovery",
    "TelicLearner",
    "TelicProgress",
    "TradeOffFit",
    "WinStayLoseShift",
    "bootstrap_interval",
    "choice_log_probs",
    "compare_models",
    "estimate_information",
    "fit_model",
    "fit_trade_off",
    "goal_policy",
    "grid_layouts",
    "implied_actions",
    "infer_goal",
    "minimize",
    "parameter",
    "policy_complexity",
    "policy_log_probs",
    "read_table",
    "recover_parameters",
    "simulate_choices",
    "subject_means",
    "telic_progress",
]
