"""Algorithm 1 on a grid world: the inserted states are a curriculum from a random walk to the goal."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array
from matplotlib.colors import LogNorm
from scipy.sparse import csgraph

from telicjax.core.information import bits
from telicjax.io.maps import Cell
from telicjax.plots.control import plot_chain
from telicjax.plots.grids import plot_cell_values
from telicjax.policies.tabular import TabularPolicy
from telicjax.studies.runtime.display import Figures, Tables, panels
from telicjax.studies.runtime.maps import MapConfig, load_world, world_dataset
from telicjax.studies.runtime.study import Count, Positive, Probability, Run, Whole
from telicjax.telic.control.controllability import make_controllable
from telicjax.telic.experiences.markov import MarkovExperiences
from telicjax.telic.state import TelicState
from telicjax.worlds.environment import Environment
from telicjax.worlds.grid import GridWorld, move_graph

_MAX_SIZE = 1_000_000


class Config(MapConfig, frozen=True, kw_only=True):
    horizon: Whole
    target: Probability
    delta_bits: Positive
    epsilon: Probability
    max_splits: Count


def _journey(world: GridWorld) -> tuple[Environment, np.ndarray, int]:
    """Episodes that end on arrival, which states are goals, and the longest way to one from a start."""
    env = world.environment
    initial = np.asarray(env.initial)
    if not np.any(world.kinds == Cell.START):
        initial = 1.0 * (np.arange(env.n_states) == np.argmax(initial > 0))
    graph, goals = move_graph(env), world.goals
    if not len(goals):
        away = csgraph.dijkstra(graph, indices=np.flatnonzero(initial), unweighted=True, min_only=True)
        goals = [np.argmax(np.where(np.isfinite(away) & (world.kinds != Cell.HOLE), away, -1))]
    ways = csgraph.dijkstra(graph.T, indices=goals, unweighted=True, min_only=True)[initial > 0]
    if not np.isfinite(ways).any() or not ways.max():
        raise ValueError("the map needs a goal cell that can be reached from the start")
    at_goal = np.isin(np.arange(env.n_states), goals)
    done = env.done | at_goal[np.asarray(env.successors)]
    journey = Environment(env.successors, env.probs, initial, done=done)
    return journey, at_goal, int(ways[np.isfinite(ways)].max())


def compute(config: Config, run: Run) -> xr.Dataset:
    world = load_world(config)
    env, at_goal, way = _journey(world)
    horizon = config.horizon or 2 * way
    if env.n_states * horizon > _MAX_SIZE:
        raise ValueError(
            f"{env.n_states:,} cells × a horizon of {horizon:,} pass the limit of {_MAX_SIZE:,}; "
            "use a smaller map, mark a start S and a goal G nearer each other, or set a lower horizon"
        )
    features = jnp.asarray(1.0 * at_goal[:, None])
    arrivals = eqx.Partial(MarkovExperiences, env=env, features=features, horizon=horizon)
    default = TabularPolicy.uniform(env.n_states, env.n_actions)
    run.say("splitting states")
    delta, options = config.delta_bits / bits(1.0), config.pick("epsilon", "max_splits")
    found = make_controllable(arrivals, default, [TelicState(config.target)], delta=delta, **options)
    longest = int(np.argmax([len(chain) for chain in found.chains]))
    chain = found.chains[longest] or [default]
    run.policies["last"] = chain[-1]

    @jax.jit
    def visits(policy: TabularPolicy) -> Array:
        def total(weights: Array) -> Array:
            return MarkovExperiences(policy, env, weights[:, None], horizon).log_partition(jnp.ones(1))

        return jax.grad(total)(jnp.zeros(env.n_states))

    counts = np.array([visits(policy) for policy in chain])
    results = world_dataset(config, world).assign_coords(step=np.arange(len(chain)))
    return results.assign(
        visits=(("step", "state"), counts),
        arrival=("step", counts[:, at_goal].sum(1)),
        step_bits=("step", bits(np.array([0, *found.divergences[longest]]))),
        inserted=sum(found.inserted),
        reason=str(found.reasons[-1]),
        shortfall_bits=bits(found.distances[-1]),
        horizon=horizon,
        **config.pick("target", "epsilon", "delta_bits"),
    )


def tables(results: xr.Dataset) -> Tables:
    return {"chain": results[["arrival", "step_bits"]].to_dataframe()}


def figures(results: xr.Dataset) -> Figures:
    chain, ax = panels((6, 4))
    plot_chain(ax, results.arrival, epsilon=float(results.epsilon))
    ax.axhspan(float(results.target), 1, color="tab:green", alpha=0.2, label="target")
    ax.set(ylabel="probability of arriving in time", title="The chain, and the states inserted on it")
    ax.legend()

    shown = np.unique(np.linspace(0, results.sizes["step"] - 1, 4).round().astype(int))
    maps, (axes,) = panels((3 * len(shown) + 1, 3.4), 1, len(shown), squeeze=False)
    norm = LogNorm(1e-3, max(float(results.visits.max()), 1))
    for ax, step in zip(axes, shown, strict=True):
        plot_cell_values(ax, results.grid, np.maximum(results.visits[step], 1e-3), norm=norm)
        ax.set_title(f"step {step}: arrives {float(results.arrival[step]):.2g}")
    maps.colorbar(axes[-1].images[-1], ax=axes, label="visits in an episode", shrink=0.8)
    return {"chain": chain, "visits": maps}


def summary(results: xr.Dataset) -> list[str]:
    reason = str(results.reason.values)
    if reason != "reached":
        reason += f"; the nearest policy was {float(results.shortfall_bits):.3g} bits from it"
    return [
        str(results.world.values),
        f"A random walk arrives within {int(results.horizon)} moves "
        f"with probability {float(results.arrival[0]):.2g}.",
        f"Target of {float(results.target):g}: {reason}.",
        f"{int(results.inserted)} states were inserted. The chain has {results.sizes['step'] - 1} steps "
        f"of at most {float(results.step_bits.max()):.3f} bits, and its last policy arrives with "
        f"probability {float(results.arrival[-1]):.3f}.",
    ]
