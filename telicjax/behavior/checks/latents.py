"""What a learner held and computed on each of a subject's trials."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from telicjax.behavior.learners.likelihood import Trials, of_subject, run_trials, score, task_size, trials_of
from telicjax.behavior.learners.models import AbstractLearner
from telicjax.behavior.learners.traced import as_traced
from telicjax.core.logspace import log_normalize, weighted
from telicjax.core.sharding import jit
from telicjax.worlds.episodes import Episodes


def trial_latents(
    model: AbstractLearner,
    episodes: Episodes,
    *,
    reward_range: Float[ArrayLike, "*subjects 2"] | None = None,
    n_states: int | None = None,
    n_actions: int | None = None,
) -> dict[str, Float[Array, "E T *A"]]:
    """Each trial's latent quantities by name, from the memory before that trial; NaN outside `episodes.mask`.

    Every learner gives each action's `probability`, their `entropy`, and the `log_probability` of the choice.
    The rest come from its `latents` method or, if it has none, are the arrays of its memory that hold one
    number, one for each action, or one for each state and action. `fit_model` explains the options.

    Examples:
        >>> episodes = tx.Episodes(None, [[0, 0, 1]], rewards=[[1, 1, 0]])
        >>> tx.trial_latents(tx.QLearner(0.5), episodes)["prediction_error"].tolist()
        [[0.5, 0.25, -0.5]]
    """
    sizes = task_size(episodes, n_states, n_actions)
    trials, _, valid = trials_of(model, episodes, reward_range)
    return _latents(as_traced(model, sizes, latents=True), trials, episodes.subject, sizes, valid)


def _from_memory(memory: PyTree, state: Array, sizes: tuple[int, int]) -> dict[str, Array]:
    found = {}
    for path, leaf in jax.tree.leaves_with_path(memory):
        name = "_".join(["memory", *(jax.tree_util.keystr((step,), simple=True) for step in path)])
        if leaf.shape in ((), sizes[1:], sizes):
            found[name] = leaf[state] if leaf.ndim == 2 else leaf
    return found


@jit
def _latents(
    model: AbstractLearner, trials: Trials, subject: Array, sizes: tuple[int, int], valid: Array
) -> dict[str, Array]:
    def episode(trials: Trials, who: Array) -> dict[str, Array]:
        learner = of_subject(model, who)

        def observe(memory: PyTree, state: Array, action: Array, reward: Array) -> dict[str, Array]:
            log_probs = log_normalize(learner.logits(memory, state))
            probs = jnp.exp(log_probs)
            own = learner.latents(memory, state, action, reward) or _from_memory(memory, state, sizes)
            return {"probability": probs, "entropy": -weighted(probs, log_probs).sum()} | own

        log_probs, seen = run_trials(learner, trials, sizes, score, observe)
        known = valid & (trials.actions >= 0)
        return {
            name: jnp.where(known[:, None] if values.ndim > 1 else known, values, jnp.nan)
            for name, values in (seen | {"log_probability": log_probs}).items()
        }

    return jax.vmap(episode)(trials, subject)
