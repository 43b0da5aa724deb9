"""Common slips with policies, features and simulators get a message that names the function at fault."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import telicjax as tx

KEY = jax.random.key(0)
TABLE = np.zeros((3, 4))


def sample(policy=None, features=None, **functions):
    if functions:
        functions = {"reset": lambda key: 0.0, "step": lambda key, x, move: (x + move, False)} | functions
        return tx.rollout(tx.GaussianPolicy(), tx.Simulator(**functions), 2, key=KEY)
    env, policy = tx.GridWorld.from_text("S..").environment, policy or tx.TabularPolicy(TABLE)
    return tx.SampledExperiences(policy, env, features or tx.reach(2), 2, key=KEY)


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        ({"policy": lambda state: TABLE[state]}, r"policy failed.*jnp.asarray\(table\)"),
        ({"policy": lambda state, key: jnp.zeros(4)}, "policy failed.*missing 1 required"),
        ({"policy": lambda state: state}, "logits that policy returns"),
        ({"policy": lambda state: jnp.zeros(3)}, "policy has 3 numbered actions"),
        ({"policy": "greedy"}, "policy must be a policy"),
        ({"features": lambda e: 1 if e.done else 0}, r"features\(episode\) failed.*jnp.where"),
        ({"features": lambda e: e.states[1:][e.mask].sum()}, "boolean indexing"),
        ({"features": lambda e: e.reward}, r"features\(episode\) failed.*no attribute 'reward'"),
        ({"features": lambda e: None}, "features must return a number"),
        ({"features": lambda e: {"steps": e.lengths}}, "features must return a number"),
        ({"reset": lambda: 0.0}, r"reset\(key\) failed"),
        ({"reset": lambda key: None}, "nothing to observe"),
        ({"step": lambda x, move: (x + move, False)}, r"step\(key, state, action\) failed"),
        ({"step": lambda key, x, move: (np.clip(np.array(x), 0, 1), False)}, "jax.numpy in place of NumPy"),
        ({"step": lambda key, x, move: (x, 1.0, False)}, r"step must return \(next state, done\)"),
    ],
)
def test_a_slip_is_named(slip, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sample(**slip)


def test_a_learner_names_a_function_that_gives_no_experiences():
    with pytest.raises(TypeError, match="what experiences_of returns"):
        tx.learn_policy(lambda x: x, jnp.zeros(2), tx.TelicState(1), optax.sgd(1), steps=1)
