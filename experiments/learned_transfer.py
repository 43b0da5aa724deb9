"""Does what some goals teach speed up learning others? `python -m experiments.learned_transfer FOLDER`.

The worlds are nine 3 × 3 rooms with doors in random places. The agent sees its position and the walls within
two cells, and each step costs 1. For each seed a source policy and its default learn half of the cells as
goals, in 64 layouts, at beta 0.3. A target task is one of the other goals, in one of those layouts or in a
new one, with starts in the quarter of the cells that are farthest from it. Each arm learns it at beta 1:

- scratch: a new network, against a uniform default;
- default: starts as the source's default, which is kept as its prior;
- InfoBot: scratch, with a bonus `c KL(source || its default) / √visits`;
- count: scratch, with a bonus `c / √visits`;
- fine-tuned: starts as the source policy, against a uniform default.

The score is the mean length of an episode over the whole of training, averaged over a seed's three tasks.
Arms share tasks and keys, and are compared by 95% t intervals of the seeds' differences. Each bonus takes the
best of three weights on two more seeds, in new layouts. Finished stages are kept in FOLDER.
"""

import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats

import telicjax as tx

SEEDS, PILOTS, TASKS, LAYOUTS = 10, 2, 3, 64
SIDE, SIGHT, HORIZON = 11, 2, 100
SOURCE_STEPS, TARGET_STEPS = 1000, 300
WEIGHTS = 0.3, 3.0, 30.0
ARMS = "scratch", "default", "InfoBot", "count", "fine-tuned"
MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
CELLS = np.array(
    [(row, column) for row in range(SIDE) for column in range(SIDE) if 3 not in (row % 4, column % 4)]
)
INPUTS = 2, 2 + (2 * SIGHT + 1) ** 2


def layout(doors):
    """Which cells are free, with a border as wide as the agent's sight, for the places of 12 doors."""
    free = np.zeros((SIDE, SIDE), bool)
    free[tuple(CELLS.T)] = True
    for (wall, room), across, along in zip(np.ndindex(2, 3), doors[:6], doors[6:], strict=True):
        free[4 * wall + 3, 4 * room + across] = free[4 * room + along, 4 * wall + 3] = True
    return np.pad(free, SIGHT)


def navigation(layouts, goals, starts):
    def reset(key):
        first, second = jax.random.split(key)
        return jax.random.randint(first, (), 0, len(layouts)), jax.random.choice(second, starts)

    def step(key, state, action):
        which, cell = state
        onward = cell + jnp.asarray(MOVES)[action]
        return (which, jnp.where(layouts[which, *(onward + SIGHT)], onward, cell)), False

    def observe(state):
        view = jax.lax.dynamic_slice(layouts, (state[0], *state[1]), (1, 2 * SIGHT + 1, 2 * SIGHT + 1))
        return jnp.concatenate([state[1], view.reshape(-1)]).astype(float)

    def arrived(goal, state):
        return jnp.all(state[1] == goal)

    simulator = tx.Simulator(reset, step, observe, 4)
    return tx.SimulatedTasks(simulator, goals.astype(float), lambda *_: -1.0, HORIZON, terminal=arrived)


def draw(seed):
    """The source's layouts and goals, and the targets' layouts `[2, TASKS, 1, ...]`, goals and starts."""
    random = np.random.default_rng(seed)
    doors = np.unravel_index(random.choice(3**12, LAYOUTS + TASKS, replace=False), (3,) * 12)
    layouts, cells = np.stack([layout(row) for row in np.transpose(doors)]), random.permutation(CELLS)
    starts = np.stack(
        [CELLS[np.argsort(np.abs(CELLS - goal).sum(1), stable=True)[-20:]] for goal in cells[-TASKS:]]
    )
    targets = np.stack([layouts[:TASKS], layouts[LAYOUTS:]])[:, :, None]
    return (layouts[:LAYOUTS], cells[:40]), (targets, cells[-TASKS:, None], starts)


def learn_source(layouts, goals, key):
    tasks = navigation(layouts, goals, jnp.asarray(CELLS))
    learned = tx.learn_relevant_information(tasks, beta=0.3, key=key, steps=SOURCE_STEPS, test_episodes=512)
    return learned.policy, learned.default, jnp.stack([learned.information, -learned.utility, learned.cut])


def learn_target(arm, weight, source, task, key):
    """The lengths of recent episodes after each update. The arm is a number, so that all compile as one."""
    (policy, default, _), (network_key, key) = source, jax.random.split(key)
    new = tx.MLPPolicy(INPUTS, 4, key=network_key, width=64)
    blind = jnp.zeros_like(new.layers[0].weights[0]), *default.layers[0].weights
    habitual = eqx.tree_at(lambda p: p.layers[0].weights, default, blind)
    first = jax.tree.map(lambda *leaves: jnp.stack(leaves)[arm], new, habitual, new, new, policy)
    prior = jax.tree.map(lambda leaf: leaf * (arm == 1), default)

    def bonus(goal, seen):
        return weight * ((arm == 2) * policy((goal, seen)).divergence(default(seen)) + (arm == 3))

    options = {"policy": first, "default": prior, "learn_default": False, "bonus": bonus}
    sizes = {"steps": TARGET_STEPS, "n_samples": 16, "test_episodes": 64}
    return -tx.learn_relevant_information(navigation(*task), beta=1.0, key=key, **options, **sizes).utilities


# Over seeds, and within each over its tasks.
_learn_targets = jax.jit(jax.vmap(jax.vmap(learn_target, (None, None, None, 0, 0)), (None, None, 0, 0, 0)))


def kept(path, like, compute):
    if not path.exists():
        tx.save_policy(compute(), path)
    return tx.load_policy(path, like)


def interval(values):
    half = scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values)
    return f"{values.mean():.1f} ({values.mean() - half:.1f} to {values.mean() + half:.1f})"


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    seeds, learn_sources = SEEDS + PILOTS, jax.jit(jax.vmap(learn_source))
    sources, (layouts, goals, starts) = jax.tree.map(lambda *x: np.stack(x), *map(draw, range(seeds)))
    source_keys = jax.random.split(jax.random.key(0), seeds)
    keys = jax.random.split(jax.random.key(1), (seeds, TASKS))
    like = jax.tree.map(jnp.zeros_like, jax.eval_shape(learn_sources, *sources, source_keys))
    trained = kept(folder / "sources.npz", like, lambda: learn_sources(*sources, source_keys))
    print("The sources' mean nats, steps and share cut:", np.mean(trained[2][:SEEDS], 0).round(3))

    def lengths(arm, weight, new, chosen):
        def compute():
            inputs = trained, (layouts[:, new], goals, starts), keys
            # In pairs, so that the pilot and the experiment compile once.
            pairs = [jax.tree.map(lambda x, i=i: x[i : i + PILOTS], inputs) for i in chosen[::PILOTS]]
            return np.concatenate([_learn_targets(ARMS.index(arm), weight, *pair) for pair in pairs])

        like = np.zeros((len(chosen), TASKS, TARGET_STEPS))
        return np.asarray(kept(folder / f"{arm}-{weight}-{new}-{chosen[0]}.npz", like, compute))

    weights = dict.fromkeys(ARMS, 0.0)
    for arm in "InfoBot", "count":
        scores = [np.nanmean(lengths(arm, weight, 1, range(SEEDS, seeds))) for weight in WEIGHTS]
        weights[arm] = WEIGHTS[np.argmin(scores)]
        print(f"{arm}: weights {WEIGHTS} score {np.round(scores, 1)} in the pilot")
    for new, title in enumerate(["New goals", "New goals and layouts"]):
        curves = {arm: lengths(arm, weights[arm], new, range(SEEDS)) for arm in ARMS}
        scores = {arm: np.nanmean(curve, (1, 2)) for arm, curve in curves.items()}
        print(f"\n{title}\n| arm | steps an episode | less scratch | less count | at the end |")
        for arm, score in scores.items():
            cells = map(interval, (score, score - scores["scratch"], score - scores["count"]))
            print(f"| {arm} | {' | '.join(cells)} | {curves[arm][..., -1].mean():.1f} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
