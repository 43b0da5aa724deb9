"""How much of a telic distance is the environment's luck? Free and causal distances against the target."""

import numpy as np
import xarray as xr
from jaxtyping import Array, Float

from telicjax.core.information import bits
from telicjax.core.status import Status
from telicjax.policies.tabular import TabularPolicy
from telicjax.studies.runtime.display import Figures, Tables, panels, status_names, table_of
from telicjax.studies.runtime.maps import MapConfig, load_world, world_dataset
from telicjax.studies.runtime.study import Count, Run
from telicjax.telic.experiences.markov import MarkovExperiences
from telicjax.telic.projection.project import project
from telicjax.telic.state import TelicState
from telicjax.worlds.environment import Environment
from telicjax.worlds.gymnasium_tables import gymnasium_table


class Config(MapConfig, frozen=True, kw_only=True):
    """See configs/luck.toml."""

    gymnasium: str
    horizon: Count
    targets: list[float]

    def __post_init__(self) -> None:
        if self.gymnasium and self.map:
            raise ValueError("give either a map or a gymnasium environment, not both")


def compute(config: Config, run: Run) -> xr.Dataset:
    """Both projections of a random walk, at each target."""
    env, rewards, sentence = _table(config.gymnasium) if config.gymnasium else _arrivals(config)
    policy = TabularPolicy.uniform(env.n_states, env.n_actions)
    walk = MarkovExperiences(policy, env, rewards[..., None], config.horizon, per_successor=True)
    own, best, luckiest = float(walk.moments[0]), *_ceilings(env, rewards, config.horizon)
    if luckiest <= own + 1e-6 * abs(own):
        raise ValueError(f"within horizon = {config.horizon} every episode gets {own:g}; change it")
    # The causal distance climbs steeply at the end of its range.
    possible = own + (best - own) * np.sin(np.linspace(0, 0.96, 20) * np.pi / 2)
    beyond = np.linspace(best, luckiest, 9)[1:] if luckiest > best + 1e-3 * (best - own) else []
    targets = np.unique(config.targets or np.append(possible, beyond))

    def distances(target: Array) -> dict[str, Array]:
        free, causal = (project(kind, TelicState(target)) for kind in (walk, walk.causal()))
        shares = {"policy_share": free.policy_share, "environment_share": free.environment_share}
        codes = {"free_code": free.status, "causal_code": causal.status}
        return {"free": free.distance, "causal": causal.distance, **shares, **codes}

    results = run.sweep("targets", distances, {"target": targets})
    quantity = "expected return" if config.gymnasium else "chance of arriving"
    return results.assign(
        own=own, best=best, quantity=f"{quantity} in {config.horizon} steps", world=sentence
    )


def tables(results: xr.Dataset) -> Tables:
    """Each target's distances, and the split of the free one."""
    table = table_of(results, "free_bits", "policy_share_bits", "environment_share_bits", "causal_bits")
    statuses = {f"{kind}_status": status_names(results[f"{kind}_code"]) for kind in ("free", "causal")}
    return {"distances": table.assign(**statuses)}


def figures(results: xr.Dataset) -> Figures:
    """The two distances, and the free one's parts."""
    figure, (both, split) = panels((10, 4), 1, 2, sharex=True)
    targets, best = results["target"].values, float(results["best"])
    for kind, label in (
        ("causal", "causal: only the policy changes"),
        ("free", "free: outcomes may change too"),
    ):
        both.plot(targets, bits(results[kind]).where(np.isfinite), "o-", markersize=3, label=label)
    shares = [bits(results[f"{part}_share"]) for part in ("policy", "environment")]
    split.stackplot(targets, *shares, labels=["policy's share", "environment's share"], colors=["C2", "0.75"])
    for ax, name in (both, "distance"), (split, "free distance"):
        ax.axvline(best, color="0.3", linestyle=":", label="the best policy")
        ax.set(xlabel=f"target: {results['quantity'].item()}", ylabel=f"{name} (bits)")
        ax.legend(loc="upper left")
    return {"distances": figure}


def summary(results: xr.Dataset) -> list[str]:
    """What a policy can reach, and the gap at the highest such target."""
    codes = results[["free_code", "causal_code"]].to_dataarray()
    unsolved = int((~codes.isin([Status.CONVERGED, Status.INFEASIBLE])).sum())
    impossible = int((results["causal_code"] == Status.INFEASIBLE).sum())
    lines = [
        f"{results['world'].item()} The {results['quantity'].item()} is {float(results['own']):.3g} for a "
        f"random walk and {float(results['best']):.3g} for the best policy.",
        f"{impossible} of {results.sizes['target']} targets are proved impossible for every policy."
        + f" {unsolved} projections were not solved." * (unsolved > 0),
    ]
    if len(reached := np.flatnonzero((codes == Status.CONVERGED).all("variable"))):
        top = results.isel(target=reached[-1])
        free, causal, luck = (bits(float(top[name])) for name in ("free", "causal", "environment_share"))
        lines.append(
            f"A target of {float(top['target']):.3g} costs a policy {causal:.3g} bits. Its free distance is "
            f"{free:.3g} bits, of which {luck:.3g} change the environment."
        )
    return lines


def _arrivals(config: Config) -> tuple[Environment, np.ndarray, str]:
    world = load_world(config)
    env = world.environment
    arrives = np.isin(env.successors, world.goals if len(world.goals) else env.n_states - 1)
    ending = Environment(env.successors, env.probs, env.initial, done=env.done | arrives, legal=env.legal)
    return ending, arrives.astype(float), world_dataset(config, world)["world"].item()


def _table(name: str) -> tuple[Environment, np.ndarray, str]:
    try:
        import gymnasium
    except ImportError:
        raise ValueError("the gymnasium setting needs Gymnasium: pip install gymnasium") from None
    try:
        made = gymnasium.make(name)
    except gymnasium.error.Error as error:
        raise ValueError(f"gymnasium: {error}") from error
    return Environment.from_gymnasium(made), gymnasium_table(made).rewards, f"World: {name}."


def _ceilings(env: Environment, rewards: Float[np.ndarray, "S A M"], horizon: int) -> tuple[float, float]:
    """The best policy's expected return, and the best episode's."""
    successors, probs, initial, done, legal = map(
        np.asarray, (env.successors, env.probs, env.initial, env.done, env.legal)
    )
    best = luckiest = np.zeros(env.n_states)
    for _ in range(horizon):
        mean, most = (rewards + np.where(done, 0, values[successors]) for values in (best, luckiest))
        best = np.max(np.sum(probs * mean, 2), 1, where=legal, initial=-np.inf)
        luckiest = np.max(most, (1, 2), where=(probs > 0) & legal[..., None], initial=-np.inf)
    return float(initial @ best), float(luckiest[initial > 0].max())
