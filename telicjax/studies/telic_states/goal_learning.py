"""The most demanding goal that each complexity budget affords, learned by gradient and checked on a grid."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr
from jaxtyping import Array
from scipy.special import expit, ndtr, rel_entr

from telicjax.core.information import bits
from telicjax.plots.control import plot_solved_curve
from telicjax.policies.gaussian import GaussianPolicy
from telicjax.studies.runtime.display import Figures, Tables, panels, table_of, tally
from telicjax.studies.runtime.study import BudgetBits, Count, Positive, Run, Several, Steps, StudyConfig
from telicjax.telic.experiences.closed_form import WalkExperiences
from telicjax.telic.learning.goal_design import learn_goal
from telicjax.telic.projection.project import telic_distance
from telicjax.telic.state import TelicState
from telicjax.worlds.gaussian_walk import GaussianWalk


class Config(StudyConfig, frozen=True, kw_only=True):
    horizon: Count
    radius: Positive
    budgets_bits: Several[BudgetBits]
    learning_rate: Positive
    steps: Steps


class RegionGoal(eqx.Module):
    """A region's centre, in standard deviations of where a walk ends, and the log-odds of ending in it."""

    place: Array
    log_odds: Array


def compute(config: Config, run: Run) -> xr.Dataset:
    spread = math.sqrt(config.horizon)
    optimizer = optax.adam(optax.cosine_decay_schedule(config.learning_rate, config.steps, 0.01))

    def objective(goal: RegionGoal) -> tuple[Array, Array]:
        centre, probability = spread * goal.place, jax.nn.sigmoid(goal.log_odds)
        walk = GaussianWalk.around(centre, radius=config.radius, horizon=config.horizon)
        cost = telic_distance(WalkExperiences(GaussianPolicy(), walk), TelicState(probability))
        return -centre * probability, cost

    def learn(goal: RegionGoal, budget: Array) -> tuple[RegionGoal, dict[str, Array]]:
        found = learn_goal(objective, goal, optimizer, steps=config.steps, budget=budget / bits(1.0))
        place = {"centre": spread * found.goal.place, "probability": jax.nn.sigmoid(found.goal.log_odds)}
        outcome = {"demand": -found.loss, "cost_bits": bits(found.cost), "steps": found.steps}
        return found.goal, place | outcome | {"status": found.status}

    def follow(budget_bits: Array) -> dict[str, Array]:
        return jax.lax.scan(learn, RegionGoal(jnp.array(1.0, float), jnp.array(-2.0, float)), budget_bits)[1]

    budgets = np.unique(np.array(config.budgets_bits, float))
    results = run.sweep("budgets", follow, {"budget_bits": budgets}, whole="budget_bits")
    results = results.assign(horizon=config.horizon, radius=config.radius)
    centres, probabilities, costs = _every_goal(results, 1000)
    best = [np.max(np.outer(probabilities, centres), where=costs <= budget, initial=0) for budget in budgets]
    return results.assign(grid_demand=("budget_bits", best))


def _every_goal(results: xr.Dataset, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A grid of goals, with their costs in bits from the closed form."""
    spread, radius = math.sqrt(int(results.horizon)), float(results.radius)
    centres = np.linspace(0, radius + spread * (3 + math.sqrt(2 * float(results.budget_bits.max()))), size)
    asked = expit(np.linspace(-7, 7, size))[:, None]
    given = (ndtr((radius - centres) / spread) - ndtr((-radius - centres) / spread))[None]
    costs = np.where(asked > given, rel_entr(asked, given) + rel_entr(1 - asked, 1 - given), 0)
    return centres, asked[:, 0], bits(costs)


def tables(results: xr.Dataset) -> Tables:
    columns = ["centre", "probability", "demand", "grid_demand", "cost_bits", "steps", "status"]
    return {"goals": table_of(results, *columns)}


def figures(results: xr.Dataset) -> Figures:
    figure, (plane, curve) = panels((10, 4), 1, 2)
    solved = results.status == 0
    plane.contour(*_every_goal(results, 300), results.budget_bits.values, colors="0.7", linewidths=0.7)
    plot_solved_curve(plane, results.centre, results.probability, solved, marker="o")
    plane.set(xlabel="centre of the region", ylabel="probability asked for")
    plane.set_title("Goals on each budget's edge")
    plot_solved_curve(curve, results.budget_bits, results.demand, solved, marker="o", label="learned")
    curve.plot(results.budget_bits, results.grid_demand, "k+", label="best of a million goals")
    curve.set(xlabel="budget (bits)", ylabel="demand: centre × probability")
    curve.legend()
    return {"goals": figure}


def summary(results: xr.Dataset) -> list[str]:
    ends = [results.isel(budget_bits=i) for i in sorted({0, results.sizes["budget_bits"] - 1})]
    return [
        *(
            f"With {float(end.budget_bits):g} bits, the most demanding goal is to end near "
            f"{float(end.centre):.2f} with probability {float(end.probability):.3f}."
            for end in ends
        ),
        f"Learned demands are at least {float((results.demand / results.grid_demand).min()):.2%} of the "
        "best on a grid of a million goals.",
        tally(results.status, "budgets"),
    ]
