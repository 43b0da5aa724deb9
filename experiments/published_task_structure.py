"""Check relevant information against outside results; exits with 1 if any is missed.

    python -m experiments.published_task_structure DATA

DATA holds two folders:

- `steyvers2019_reward_complexity`: `task.csv` (state, Ps, Q1 to Q4) and `published_curve.csv` (beta, R, V),
  converted from the .mat files of https://github.com/sjgershm/reward-complexity at commit 5f38e96.
- `movingai`: maps with their `.scen` files, from https://movingai.com/benchmarks.
"""

import argparse
import sys
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pandas as pd

import telicjax as tx


def steyvers_curve(folder):
    task, curve = pd.read_csv(folder / "task.csv"), pd.read_csv(folder / "published_curve.csv")
    result = tx.one_step_frontier(task.Ps.to_numpy(), task.filter(like="Q").to_numpy(), curve.beta.to_numpy())
    error = np.abs(np.stack([result.information, result.utility], 1) - curve[["R", "V"]].to_numpy()).max()
    yield f"Steyvers task, {len(curve)} betas: off by {error:.1e}", result.converged.all() and error <= 1e-5


def scenario_lengths(folder):
    for path in sorted(folder.glob("*.scen")):
        names = ["bucket", "map", "width", "height", "x", "y", "goal_x", "goal_y", "length"]
        scenarios = pd.read_csv(path, sep="\t", skiprows=1, names=names)
        world = tx.GridWorld.from_file(folder / Path(scenarios["map"][0]).name, neighbours=8)
        starts, goals = (
            list(map(world.state_at, scenarios[f"{end}y"], scenarios[f"{end}x"])) for end in ("", "goal_")
        )
        tasks = tx.TaskFamily.navigation(world.environment, goals, step_costs=world.step_lengths)
        result = tx.relevant_information(tasks, beta=np.inf)
        error = np.abs(np.asarray(result.values)[range(len(goals)), starts] + scenarios.length).max()
        # Some files round their lengths to four decimals.
        yield f"{path.name}, {len(goals)} lengths: off by {error:.1e}", result.converged and error <= 1e-4


def value_iteration(environment, discount):
    table, values, change = environment.unwrapped.P, np.zeros(environment.observation_space.n), 1
    while change > 1e-13:
        new = [
            max(
                sum(p * (r + discount * values[to] * (not done)) for p, to, r, done in listed)
                for listed in table[s].values()
            )
            for s in range(len(table))
        ]
        values, change = np.array(new), np.abs(new - values).max()
    return values


def gymnasium_values():
    for name in ("FrozenLake-v1", "FrozenLake8x8-v1", "Taxi-v4", "CliffWalking-v1"):
        for discount in (1, 0.95):
            environment = gymnasium.make(name)
            tasks = tx.TaskFamily.from_gymnasium(environment, discount=discount)
            result = tx.relevant_information(tasks, beta=np.inf, alpha=1)
            found = np.concatenate([result.values, tx.policy_values(result.policy, tasks)])
            error = np.abs(found - value_iteration(environment, discount)).max()
            yield f"{name}, discount {discount}: off by {error:.1e}", result.converged and error <= 1e-8


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    jax.config.update("jax_enable_x64", True)
    checks = (
        steyvers_curve(data / "steyvers2019_reward_complexity"),
        scenario_lengths(data / "movingai"),
        gymnasium_values(),
    )
    missed = 0
    for claim, holds in (result for check in checks for result in check):
        print("ok    " if holds else "MISSED", claim, flush=True)
        missed += not holds
    sys.exit(missed > 0)


if __name__ == "__main__":
    main()
