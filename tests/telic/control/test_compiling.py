"""A second eager call with new values runs the program that the first one made."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import telicjax as tx

ADAM, WORLD = optax.adam(0.1), tx.GridWorld.from_text("S..").environment


def coin(log_odds):
    return tx.FiniteExperiences(jax.nn.log_sigmoid(jnp.stack([-log_odds, log_odds])), [0, 1])


def pair(x):
    return -x, x**2


def table(v):
    return tx.TabularPolicy(np.full((3, 4), v / 2))


def key(v):
    return jax.random.key(int(4 * v))


def sampling(v):
    return table(v), WORLD, tx.reach(1 + (v == 1)), 3


def learning(v):
    return *sampling(v), tx.TelicState(v), ADAM


def limits(v):
    return {"tolerance": v / 1e6, "max_steps": int(50 * v)}


COMPILED = [
    *(("control.policy_search", name) for name in ("_nearest", "_best", "_curve")),
    ("control.waypoints", "_place"),
    ("learning.goal_design", "train_goal"),
    ("learning.gradient", "_learn"),
    ("learning.adaptation", "_descend"),
]
CALLS = {
    "nearest_policy": lambda v: tx.nearest_policy(coin, v / 2, tx.TelicState(v), initial=v / 3, **limits(v)),
    "best_policy": lambda v: tx.best_policy(coin, v / 2, tx.Goal(v), delta=v, **limits(v)),
    "goal_curve": lambda v: tx.goal_complexity_curve(coin, v / 2, tx.Goal(v), [v, 2 * v], **limits(v)),
    "granularity_curve": lambda v: tx.granularity_complexity_curve(
        coin, v / 2, tx.TelicState, [v], **limits(v)
    ),
    "place_waypoints": lambda v: tx.place_waypoints(
        coin, v / 2, tx.TelicState(v), 1, steps=2, tolerance=v / 9
    ),
    "learn_goal": lambda v: tx.learn_goal(pair, v / 2, ADAM, steps=2, budget=v, tolerance=v / 9),
    "learn_policy": lambda v: tx.learn_policy(
        coin, jnp.asarray(v / 2), tx.TelicState(v), ADAM, steps=2, tolerance=v
    ),
    "learn_from_rollouts": lambda v: tx.learn_from_rollouts(*learning(v), key=key(v), steps=2, tolerance=v),
    "adapt_proposal": lambda v: tx.adapt_proposal(*learning(v), key=key(v), steps=2),
}


class Stop(Exception):
    """Carries what a solver gave to its compiled part."""


@pytest.mark.parametrize("name", CALLS)
def test_a_solver_gives_its_compiled_part_new_values_only_as_arrays(name, monkeypatch):
    """The compiled part's cache has these keys, and comparing them takes no compilation."""

    def stop(*arguments):
        raise Stop(arguments)

    for module, function in COMPILED:
        monkeypatch.setattr(f"telicjax.telic.{module}.{function}", stop)

    def signature(value):
        with pytest.raises(Stop) as stopped:
            CALLS[name](value)
        leaves, structure = jax.tree.flatten(stopped.value.args)
        return structure, [jax.typeof(leaf) if eqx.is_array(leaf) else leaf for leaf in leaves]

    assert signature(0.75) == signature(1)


ODDS = np.zeros(1)


def shifted(log_odds):
    return coin(log_odds + ODDS[0])


class Shifted(eqx.Module):
    """A user's own kind of experiences, whose methods read a global."""

    log_odds: jax.Array

    def log_partition(self, multipliers):
        return shifted(self.log_odds).log_partition(multipliers)

    def divergence(self, other):
        return shifted(self.log_odds).divergence(shifted(other.log_odds))


READERS = {
    "best_policy": lambda: tx.best_policy(shifted, 0.0, tx.Goal(), delta=1),
    "goal_curve": lambda: tx.goal_complexity_curve(shifted, 0.0, tx.Goal(), [1]),
    "granularity_curve": lambda: tx.granularity_complexity_curve(shifted, 0.0, tx.TelicState, [1]),
    "place_waypoints": lambda: tx.place_waypoints(shifted, 0.0, tx.TelicState(1), 1, optax.adam(1.0)),
    "reachable_states": lambda: tx.reachable_states(shifted, 0.0, [tx.TelicState(1)], delta=1),
    "learn_goal": lambda: tx.learn_goal(lambda x: shifted(x).moments[0], 0.0, ADAM, steps=2),
    "learning_rate": lambda: tx.learn_goal(jnp.square, 0.0, optax.adam(float(ODDS[0])), steps=2),
    "own_kind": lambda: tx.nearest_policy(Shifted, 0.0, tx.TelicState(1)),
}


@pytest.mark.parametrize("name", READERS)
def test_what_a_function_reads_reaches_the_compiled_part_on_each_call(name, monkeypatch):
    def stop(*arguments):
        raise Stop(arguments)

    for module, function in (*COMPILED, ("control.solver.explorer", "describe")):
        monkeypatch.setattr(f"telicjax.telic.{module}.{function}", stop)

    def given(value):
        monkeypatch.setitem(globals(), "ODDS", np.array([value]))
        with pytest.raises(Stop) as stopped:
            READERS[name]()
        return stopped.value.args

    first, same, other = given(0.5), given(0.5), given(2.0)
    assert eqx.tree_equal(first, same) and not eqx.tree_equal(first, other)
    assert (jax.tree.structure(first) == jax.tree.structure(other)) == (name != "own_kind")
