import functools
import itertools
import math

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import telicjax as tx
from experiments.benchmarks.rollout_peers import SparseProduct, ordered_visits
from telicjax import avoid, reach

STATES, ACTIONS, HORIZON = 3, 2, 4
LOOP = tx.GridWorld.from_text("...").environment


def random_formula(rng, depth):
    kind = (
        rng.choice(["not", "and", "or", "within", "then", "then"])
        if depth
        else rng.choice(["reach", "avoid"])
    )
    if not depth:
        place = ("reach", rng.choice(STATES, rng.integers(1, 3), replace=False).tolist())
        return place if kind == "reach" or rng.random() < 0.5 else ("not", place)
    first, second = (random_formula(rng, rng.integers(depth // 2, depth)) for _ in range(2))
    if kind == "then":
        second = ("within", second, int(rng.integers(1, 3))) if rng.random() < 0.5 else second
        head, tail = (part[1] if part[0] == "then" else [(part, False)] for part in (first, second))
        return "then", [*head, (tail[0][0], rng.random() < 0.7), *tail[1:]]
    if kind == "not":
        return first[1] if first[0] == "not" else ("not", first)
    return ("within", first, int(rng.integers(1, 4))) if kind == "within" else (kind, first, second)


def build(formula):
    match formula:
        case "reach", place:
            return reach(place)
        case "not", inner:
            return ~build(inner)
        case "and", first, second:
            return build(first) & build(second)
        case "or", first, second:
            return build(first) | build(second)
        case "within", inner, steps:
            return build(inner).within(steps)
        case "then", [(first, _), *later]:
            return functools.reduce(lambda goal, s: goal.then(build(s[0]), retry=s[1]), later, build(first))


def judge(formula, trace, opening):
    """Whether the formula holds on the trace, and whether that is settled, by slicing."""
    match formula:
        case "reach", place:
            return (any(state in place for state in trace),) * 2
        case "not", inner:
            holds, settled = judge(inner, trace, opening)
            return not holds, settled
        case "and", first, second:
            parts = [judge(part, trace, opening) for part in (first, second)]
            return all(p[0] for p in parts), (False, True) in parts or all(p[1] for p in parts)
        case "or", first, second:
            parts = [judge(part, trace, opening) for part in (first, second)]
            return any(p[0] for p in parts), (True, True) in parts or all(p[1] for p in parts)
        case "within", inner, steps:
            holds, settled = judge(inner, trace[: steps + opening], opening)
            return holds, settled or len(trace) >= steps + opening
        case "then", stages:
            index = begin = 0
            for end in range(1, len(trace) + 1):
                stage, retry = stages[index]
                holds, settled = judge(stage, trace[begin:end], opening and begin == 0)
                if settled and not holds:
                    if not retry:
                        return False, True
                    index, begin = 0, end
                elif index == len(stages) - 1:
                    if settled:
                        return True, True
                elif holds and (settled or not judge(stage, (), False)[0]):
                    index, begin = index + 1, end
            return index == len(stages) - 1 and judge(stages[-1][0], trace[begin:], False)[0], False


def random_goals(seed):
    rng = np.random.default_rng(seed)
    while True:
        formula = random_formula(rng, 3)
        try:
            yield formula, build(formula)
        except ValueError as error:
            assert "never over" in str(error)


def read(automaton, trace):
    letters = automaton.labels[list(trace)]
    return functools.reduce(
        lambda q, letter: automaton.table[q, letter], letters[1:], automaton.first[letters[0]]
    )


def test_automata_agree_with_slicing_every_trace_on_random_formulas():
    traces = [t for length in (1, 3, 6) for t in itertools.product(range(STATES), repeat=length)][::7]
    mixed = 0
    for formula, goal in itertools.islice(random_goals(0), 150):
        automaton = jax.tree.map(np.asarray, tx.Automaton(goal, LOOP))
        found = [automaton.holds[read(automaton, trace), 0] for trace in traces]
        assert found == [judge(formula, trace, True)[0] for trace in traces], formula
        mixed += len(set(found)) == 2
    assert mixed > 75


@pytest.mark.parametrize(
    ("trace", "expected"),
    [("0221", False), ("021", True), ("0001", False), ("00001", True), ("1", False), ("02201", True)],
)
def test_a_sequence_has_one_attempt_at_a_time(trace, expected):
    automaton = jax.tree.map(np.asarray, tx.Automaton(reach(0).then(reach(1).within(2)), LOOP))
    assert automaton.holds[read(automaton, map(int, trace)), 0] == expected


FORMULAS = [
    ("then", [(("reach", [0]), False), (("within", ("reach", [1]), 2), True)]),
    ("or", ("not", ("within", ("reach", [1]), 2)), ("reach", [2])),
]
INITIAL, ENDS = np.array([0.5, 0.3, 0.2]), np.arange(STATES * ACTIONS).reshape(STATES, ACTIONS) == 5


@functools.cache
def trajectories():
    """Every trajectory, with the formulas judged by slicing."""
    automaton, episodes = jax.tree.map(np.asarray, tx.Automaton(list(map(build, FORMULAS)), LOOP)), set()
    for start, *steps in itertools.product(range(STATES), *[range(ACTIONS * STATES)] * HORIZON):
        path, state, memory = [], start, read(automaton, [start])
        for action, successor in (divmod(step, STATES) for step in steps):
            path.append((memory, state, action, successor))
            if ENDS[state, action]:
                break
            state, memory = successor, automaton.table[memory, automaton.labels[successor]]
        episodes.add(tuple(path))
    counts = np.zeros((len(episodes), automaton.n_states, STATES, ACTIONS, STATES))
    for row, path in enumerate(episodes):
        np.add.at(counts[row], tuple(zip(*path, strict=True)), 1)
    traces = [(path[0][1], *(step[3] for step in path)) for path in episodes]
    features = np.array([[judge(formula, trace, True)[0] for formula in FORMULAS] for trace in traces])
    return np.log(INITIAL[[trace[0] for trace in traces]]), counts, features


def listed(logits, transitions):
    first, counts, features = trajectories()
    chances = transitions / transitions.sum(-1, keepdims=True)
    step = jax.nn.log_softmax(logits)[..., None] + jnp.log(chances)[None]
    return tx.FiniteExperiences(first + jnp.tensordot(counts, step, 4), features)


@pytest.mark.long
def test_projection_derivatives_and_divergence_match_the_listed_trajectories():
    trajectories()
    rng = np.random.default_rng(1)
    transitions = rng.dirichlet(np.ones(STATES), (STATES, ACTIONS))
    env = tx.Environment.from_dense(transitions, INITIAL, done=ENDS)
    automaton = tx.Automaton([build(formula) for formula in FORMULAS], env)
    logits, others = rng.normal(size=(2, automaton.n_states, STATES, ACTIONS))

    def exact(logits, transitions):
        world = eqx.tree_at(lambda e: e.probs, env, jnp.asarray(transitions))
        return tx.TemporalExperiences(tx.TabularPolicy(logits), world, automaton, HORIZON)

    def outputs(kind):
        def moment(logits, transitions):
            return kind(logits, transitions).log_partition(jnp.array([1.0, -2.0]))

        result = tx.project(kind(logits, transitions), tx.TelicState([0.9, -np.inf], [np.inf, 0.3]))
        divergence = result.experiences.divergence(kind(others, transitions))
        return result.distance, result.multipliers, divergence, jax.grad(moment, (0, 1))(logits, transitions)

    kinds = exact, listed
    ours, theirs = (jax.tree.leaves(jax.jit(outputs, static_argnums=0)(kind)) for kind in kinds)
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-8)


def test_five_ordered_locations_in_float32_match_an_independent_float64_recursion():
    with jax.enable_x64(False):
        env, automaton = ordered_visits()
        logits = np.random.default_rng(0).normal(size=(82, 157, 4)).astype(np.float32)

        def distance(logits):
            experiences = tx.TemporalExperiences(tx.TabularPolicy(logits), env, automaton, 120)
            return tx.telic_distance(experiences, tx.TelicState(0.9))

        program = jax.jit(jax.value_and_grad(distance)).lower(logits).compile()
        value, gradient = program(logits)
        peer = SparseProduct(jax.jit(tx.Automaton.product)(automaton, env), np.asarray(automaton.holds)[:, 0])
    expected, slope = peer.distance(logits, 120, 0.9, gradient=True)
    assert value.dtype == np.float32 and float(value) == pytest.approx(expected, rel=1e-5)
    assert np.abs(gradient - slope).max() < 1e-4 * np.abs(slope).max()
    assert program.memory_analysis().temp_size_in_bytes < 100e6


@pytest.mark.long
def test_rare_certain_and_impossible_goals_in_one_batch_in_float32():
    """Walking straight down a corridor has probability `p ** 60`, which here runs from 1e-360 to nearly 1."""
    with jax.enable_x64(False):
        env = tx.GridWorld.from_text("S" + "." * 60).environment
    automaton = tx.Automaton(reach(60), env)

    def distances(east):
        logits = jnp.zeros((61, 4)).at[:, 1].set(east)
        experiences = tx.TemporalExperiences(tx.TabularPolicy(logits), env, automaton, 60)
        return tx.telic_distance(experiences, tx.TelicState(0.5, 0.5))

    east = np.array([-13.0, 0.0, 3.0, 30.0, -np.inf], np.float32)
    with jax.enable_x64(False):
        values, slopes = jax.jit(jax.vmap(jax.value_and_grad(distances)))(east)
    log_step = -np.log1p(3 * np.exp(-east[:4].astype(float)))
    log_p, log_rest = 60 * log_step, np.log(-np.expm1(60 * log_step))
    np.testing.assert_allclose(values[:4], -math.log(2) - (log_p + log_rest) / 2, rtol=1e-4)
    expected = 30 * np.expm1(log_step) * (1 - np.exp(log_p - log_rest))
    np.testing.assert_allclose(slopes[:4], expected, rtol=1e-3)
    assert values[4] == np.inf and slopes[4] == 0


@pytest.mark.long
def test_frozen_lake_with_a_traced_environment_and_place():
    env = tx.Environment.from_gymnasium(gymnasium.make("FrozenLake8x8-v1"))

    @jax.jit
    def solve(env, place):
        experiences = tx.TemporalExperiences(tx.TabularPolicy.uniform(64, 4), env, reach(place), 200)
        return experiences.log_probability, tx.project(experiences, tx.TelicState(0.9))

    log_probability, result = solve(env, 63)
    assert math.exp(log_probability[0]) == pytest.approx(0.0019013955, rel=1e-7)
    assert float(result.distance) == pytest.approx(5.31375782, rel=1e-7)
    assert solve(env, 0)[1].distance == 0
    assert solve(env, 64)[1].status == tx.Status.INVALID_INPUT


@pytest.mark.long
def test_second_derivatives_match_differences_of_first_ones():
    automaton = tx.Automaton(reach(0).then(reach(2).within(3)), LOOP)
    logits, direction = np.random.default_rng(2).normal(size=(2, 3, 4))

    def log_probability(step):
        policy = tx.TabularPolicy(logits + step * direction)
        return tx.TemporalExperiences(policy, LOOP, automaton, 6).log_probability[0]

    both = jax.jit(lambda step: jax.jvp(jax.grad(log_probability), (step,), (1.0,)))
    assert float(both(0.0)[1]) == pytest.approx(float(both(1e-5)[0] - both(-1e-5)[0]) / 2e-5, rel=1e-6)


def test_size_grows_with_the_sum_of_the_windows_and_places_take_any_form():
    env = tx.GridWorld.rooms(2, 3).environment
    goal = functools.reduce(lambda goal, s: goal.then(reach(s).within(50)), range(1, 20), reach(0))
    assert tx.Automaton(goal, env).n_states == 19 * 50 + 2
    forms = [[3, 4], {3, 4}, range(3, 5), np.isin(np.arange(157), [3, 4]), lambda s: (s == 3) | (s == 4)]
    assert all(np.flatnonzero(tx.Automaton(reach(place), env).labels).tolist() == [3, 4] for place in forms)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda env: functools.reduce(lambda a, b: a & b, map(reach, range(40))), "limit"),
        (lambda env: reach(0).within(10**9), "limit"),
        (lambda env: reach(0).within(0), "steps"),
        (lambda env: reach(157), "0 to 156"),
        (lambda env: reach((1, 2)), "state_at"),
        (lambda env: reach(1.5), "place"),
        (lambda env: reach(lambda s: s + 1), "one boolean"),
        (lambda env: avoid(1).then(reach(2)), "never over"),
        (lambda env: reach(1).then(2), "reach or avoid"),
        (lambda env: [], "goals"),
        (lambda env: tx.Automaton(reach(1), LOOP), "another environment"),
    ],
)
def test_bad_and_oversized_goals_are_refused(make, message):
    env = tx.GridWorld.rooms(2, 3).environment
    with pytest.raises(ValueError, match=message):
        tx.TemporalExperiences(tx.TabularPolicy.uniform(157, 4), env, make(env), 10)


def test_an_oversized_product_a_wrong_policy_and_python_keywords_are_refused():
    env = tx.GridWorld.rooms(8, 8, slip=0.1).environment
    with pytest.raises(ValueError, match="outcomes"):
        tx.TemporalExperiences(tx.TabularPolicy.uniform(env.n_states, 4), env, reach(0).within(5000), 10)
    with pytest.raises(ValueError, match="policy"):
        tx.TemporalExperiences(tx.TabularPolicy.uniform(7, 3, 4), LOOP, reach(0), 10)
    with pytest.raises(TypeError, match="&"):
        _ = reach(0) and reach(1)
