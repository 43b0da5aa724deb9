"""Fitting a learner to a population, until the chains can be trusted."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from telicjax.behavior.learners.likelihood import task_size, trials_of
from telicjax.behavior.learners.models import AbstractLearner
from telicjax.behavior.learners.traced import as_traced
from telicjax.behavior.population.chains import Chains, joined
from telicjax.behavior.population.conditions import recode
from telicjax.behavior.population.coordinates import Coordinates
from telicjax.behavior.population.density import Hierarchy, Likelihood, Subjects
from telicjax.behavior.population.design import Columns, Design, make_design
from telicjax.behavior.population.diagnostics import LEAST_ESS, MOST_R_HAT, Mixing, mixing
from telicjax.behavior.population.kernels import RUN, Draws, Target, require_numpyro
from telicjax.behavior.population.priors import Prior, complete_priors, require_names, to_logit
from telicjax.behavior.population.quantities import Quantity, identification, quantities
from telicjax.behavior.population.result import PopulationFit
from telicjax.core.checks import is_traced, require_count, require_key
from telicjax.core.memory import require_memory
from telicjax.core.status import Status
from telicjax.worlds.episodes import Episodes

# After a divergence the draws are thrown away, and the chains go on with the next of these.
_ACCEPTS = (0.95, 0.99)
# What a draw of one coefficient takes on the host, with its copies.
_BYTES = 48


def fit_population(
    model: AbstractLearner,
    episodes: Episodes,
    *,
    key: PRNGKeyArray,
    groups: Columns | Sequence | None = None,
    covariates: Columns | None = None,
    effects: Mapping[str, Sequence[str]] | None = None,
    priors: Mapping[str, Prior] | Prior | None = None,
    fixed: Sequence[str] = (),
    chains: int = 4,
    draws: int = 1000,
    max_draws: int | None = None,
    target_accept: float = 0.8,
    vectorize: bool = False,
    progress: Callable[[str], object] | None = None,
    reward_range: Float[ArrayLike, "*subjects 2"] | None = None,
    n_states: int | None = None,
    n_actions: int | None = None,
) -> PopulationFit:
    """Fit all subjects at once by NumPyro's NUTS, each one drawn from a population.

    A parameter is `low + (high - low) sigmoid(u)`. For subject `s` in condition `c`, its logit is
    `u = typical + effects(s, c) + spread · z(s) + condition_spread · z(s, c)`, with normal `z`. Effects are
    those of groups, covariates and the episodes' conditions, and of conditions crossed with the others.

    The chains decide on the host how long to run, so this cannot be called under `jit` or `vmap`.

    Args:
        groups: each subject's label, or several such columns by name. A column is in the order of
            `episodes.labels.subject`, or is a mapping or a Series from those labels.
        covariates: columns of numbers, by name.
        effects: the parameters that a predictor acts on, as in `{"group": ["learning_rate"]}`.
            A predictor that is left out acts on all.
        priors: one `Prior` for all parameters, or some by name.
        fixed: parameters that keep the model's value.
        draws: the least number for each chain after the warm-up, rounded up to a multiple of 50.
        max_draws: how far the chains may go on until they converge; by default 8,000, or `draws` if more.
        target_accept: NUTS's first mean acceptance. After a divergence it starts again with 0.95, then 0.99.
        vectorize: whether the chains run as one batch, which suits a GPU, and not on a thread each.
        progress: is told of each stage, in words; `print` will do.
        reward_range: as in `fit_model`, and so are `n_states` and `n_actions`.

    Examples:
        >>> truth, key = tx.QLearner([0.1] * 4 + [0.8] * 4, 8.0), jax.random.key(0)
        >>> episodes = tx.simulate_choices(truth, [0.7, 0.3], 60, key=key)
        >>> options = {"groups": [*"aaaabbbb"], "fixed": "inverse_temperature", "draws": 300}
        >>> fit = tx.fit_population(truth, episodes, key=key, **options)
        >>> effect = fit.effects().iloc[0]
        >>> bool(fit.converged), effect["contrast"], bool(effect["lower"] > 0)
        (True, 'b - a', True)
    """
    if is_traced(jnp.zeros(())) or is_traced((model, episodes, key, reward_range, groups, covariates)):
        raise ValueError(
            "fit_population runs until its chains converge, so call it outside jit, vmap and grad"
        )
    sizes, key = task_size(episodes, n_states, n_actions), require_key(key)
    trials, ends, _ = trials_of(model, episodes, reward_range)
    fixed = [fixed] if isinstance(fixed, str) else fixed
    require_names("fixed", fixed, list(model.bounds), "parameters")
    if not (names := tuple(name for name in model.bounds if name not in fixed)):
        raise ValueError(
            "there is nothing to fit: declare a field with parameter(), and leave it out of fixed"
        )
    design, priors = (
        make_design(episodes, names, groups, covariates, effects),
        complete_priors(model, names, priors),
    )
    chains, draws = require_count("chains", chains), require_count("draws", draws)
    most = max(8000, draws) if max_draws is None else require_count("max_draws", max_draws, draws)
    if not 0 < target_accept < 1:
        raise ValueError(f"target_accept must lie strictly between 0 and 1, not {target_accept}")
    each = _BYTES * chains * len(design.coefficients) * len(design.subjects)
    require_memory("fit_population, at max_draws,", each, most, "draws")
    require_numpyro()

    recoded, hierarchy = (
        recode(episodes, sizes, ends, design.condition_rows),
        Hierarchy.of(design, priors, model.bounds),
    )
    learner = as_traced(model.replace(**dict.fromkeys(model.bounds, np.zeros(()))), sizes)
    counts = tuple((name, len(design.conditions) if design.by_condition(name) else 1) for name in names)
    likelihood = Likelihood(learner, design.within, counts, recoded.sizes, recoded.alternating)
    held = {name: getattr(model, name) for name in fixed}
    subjects = Subjects.of(trials._replace(states=recoded.episodes.states), episodes, design, held)
    target = Target(hierarchy, likelihood, subjects, Coordinates.plain(hierarchy), np.array(0.8))  # pyright: ignore[reportArgumentType]
    say = progress or (lambda _: None)
    say(f"warming up {chains} chains on {len(design.subjects):,} subjects")
    runner = Chains(target, key, chains, bool(vectorize))
    pilot = runner.warm_up()
    _require_finite(target, design, pilot)

    def judge(drawn: Draws) -> _Judged:
        found = quantities(design, hierarchy, model.bounds, drawn.position)
        return _Judged(drawn, found, {name: mixing(quantity.draws) for name, quantity in found.items()})

    accepts = [target_accept, *(accept for accept in _ACCEPTS if accept > target_accept)]
    judged = _sample(runner, pilot, judge, accepts, (math.ceil(draws / RUN), math.ceil(most / RUN)), say)
    return _report(model, design, priors, judged, ends, sizes)


class _Judged(NamedTuple):
    draws: Draws
    found: dict[tuple[str, str], Quantity]
    mixing: dict[tuple[str, str], Mixing]

    @property
    def r_hat(self) -> float:
        return float(np.max([own.r_hat.max() for own in self.mixing.values()]))

    @property
    def ess(self) -> float:
        return float(np.min([np.minimum(own.ess_bulk, own.ess_tail).min() for own in self.mixing.values()]))

    @property
    def status(self) -> Status:
        if self.draws.stats["diverging"].any():
            return Status.NO_PROGRESS
        return Status.CONVERGED if self.r_hat < MOST_R_HAT and self.ess >= LEAST_ESS else Status.STEP_LIMIT


def _sample(
    runner: Chains,
    pilot: Draws,
    judge: Callable[[Draws], _Judged],
    accepts: list[float],
    runs: tuple[int, int],
    say: Callable[[str], object],
) -> _Judged:
    """Draw until the chains converge or reach the most runs, and start again if one diverges."""
    accept, *smaller_steps = accepts
    runner.tune(pilot, accept)
    (wanted, most), parts = runs, []
    while True:
        say(f"drawing up to {wanted * RUN:,} a chain, with target_accept = {accept}")
        done = sum(part.slopes.shape[1] for part in parts) // RUN
        parts = [joined([*parts, runner.draw(wanted - done, until_divergence=bool(smaller_steps))])]
        if smaller_steps and parts[0].stats["diverging"].any():
            return _sample(runner, joined([pilot, *parts]), judge, smaller_steps, runs, say)
        judged = judge(parts[0])
        # Chains that are this far from enough draws are stuck, and more would only cost time.
        hopeless = wanted * RUN >= 1000 and judged.ess * most / wanted < LEAST_ESS / 4
        if judged.status != Status.STEP_LIMIT or wanted == most or hopeless:
            return judged
        wanted = min(most, math.ceil(wanted * np.clip(1.2 * LEAST_ESS / max(judged.ess, 1), 1.5, 3)))


def _require_finite(target: Target, design: Design, pilot: Draws) -> None:
    if pilot.usable:
        return
    last = jax.tree.map(lambda x: x[:, -1], pilot.position).coefficients(target.hierarchy)
    scores = eqx.filter_jit(jax.vmap(jax.vmap(target.likelihood.__call__, (1, 0)), (0, None)))(
        last, target.subjects
    )
    broken = ~np.isfinite(np.asarray(scores)).all(0)
    what = "likelihood" if broken.any() else "likelihood's derivative"
    who = design.subjects[
        np.argmax(broken if broken.any() else ~np.isfinite(np.asarray(pilot.slopes)).any(1).all((0, 1)))
    ]
    raise ValueError(
        f"the {what} for subject {who!r} is not finite at any parameters that were tried; look in the "
        "learner for a choice with probability 0, or for a logarithm, a root or a division at 0"
    )


def _worst(design: Design, judged: _Judged) -> str:
    def badness(own: Mixing) -> np.ndarray:
        lack = LEAST_ESS / np.maximum(np.minimum(own.ess_bulk, own.ess_tail), 1)
        return np.maximum((own.r_hat - 1) / (MOST_R_HAT - 1), lack)

    name, kind = key = max(judged.mixing, key=lambda key: badness(judged.mixing[key]).max())
    if "subject" not in judged.found[key].dims:
        return f"The chains mix worst in {name}_{kind}."
    own = badness(judged.mixing[key]).reshape(len(design.subjects), -1).max(1)
    return f"The chains mix worst in {name} of subject {design.subjects[np.argmax(own)]!r}."


def _report(
    model: AbstractLearner,
    design: Design,
    priors: dict[str, Prior],
    judged: _Judged,
    ends: jax.Array,
    sizes: tuple[int, int],
) -> PopulationFit:
    draws, stats = {key: quantity.draws for key, quantity in judged.found.items()}, judged.draws.stats
    subjects = {name: draws[name, ""] for name in priors}
    logits = {name: to_logit(draws[name, "typical"], *model.bounds[name]).ravel() for name in priors}
    unidentified, notes = identification(logits, subjects, priors)
    return PopulationFit(
        status=jnp.int32(judged.status),
        residual=jnp.asarray(judged.r_hat - 1),
        steps=jnp.int32(stats["diverging"].shape[1]),
        model=model.replace(**{name: values.mean((0, 1)) for name, values in subjects.items()}),
        r_hat=jnp.asarray(judged.r_hat),
        ess=jnp.asarray(judged.ess),
        divergences=jnp.int32(stats["diverging"].sum()),
        reward_range=ends,
        priors=priors,
        unidentified=unidentified,
        notes=notes + (_worst(design, judged),) * (judged.status == Status.STEP_LIMIT),
        _draws=draws,
        _mixing=judged.mixing,
        _stats=jax.tree.map(np.asarray, stats),
        _dims=tuple((key, quantity.dims) for key, quantity in judged.found.items()),
        _design=design,
        _sizes=sizes,
    )
