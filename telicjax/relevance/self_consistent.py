"""Van Dijk and Polani's iteration, `π ∝ p(a|g)^α p(a|s)^(1-α) exp(β U)`, which is not a minimization."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from telicjax.core.loop import Outcome, converge
from telicjax.core.status import verdict
from telicjax.relevance.evaluation import evaluate
from telicjax.relevance.objective import Objective, Point, marginals_of
from telicjax.relevance.process import log_softmax, sum_actions

_DAMPING = 0.5


def update(objective: Objective, probs: Float[Array, "A S G"]) -> tuple[Float[Array, "A S G"], Array, Array]:
    """The log-probabilities after one undamped iteration, and the log prior and values behind them."""
    process = objective.process
    assert objective.links is not None
    _, values = evaluate(process, objective.links, probs)
    prior = marginals_of(process.weights, probs).log_prior(objective.alpha)
    advantage = process.action_values(values) - values[None]
    return log_softmax(prior + objective.beta * advantage, process.allowed), prior, values


def iterate(
    objective: Objective,
    logits: Float[Array, "A S G"],
    tolerance: Float[Array, ""],
    max_steps: ArrayLike,
    valid: ArrayLike,
) -> Outcome[Point]:
    """Seek a fixed point. The residual is the mean squared Hellinger distance to the update, times 1000."""
    allowed, weights = objective.process.allowed, objective.process.weights
    floor = 0.8 * jnp.log(jnp.finfo(logits.dtype).tiny)

    def step(state: tuple[Point, Array]) -> tuple[tuple[Point, Array], Array, Array]:
        log_probs = jnp.where(allowed, jnp.maximum(log_softmax(state[1], allowed), floor), -jnp.inf)
        probs = jnp.exp(log_probs)
        target, prior, values = update(objective, probs)
        # Pairs of no weight count as well, since others pass through them.
        distance = sum_actions((jnp.exp(target / 2) - jnp.sqrt(probs)) ** 2)
        residual = 500 * jnp.sum((weights + 1 / weights.size) * distance)
        information = jnp.sum(weights * sum_actions(probs * jnp.where(allowed, log_probs - prior, 0)))
        utility = jnp.sum(weights * values)
        point = Point(log_probs, values, utility, information - objective.beta * utility)
        return (
            (point, _DAMPING * log_probs + (1 - _DAMPING) * target),
            residual,
            verdict(residual <= tolerance),
        )

    outcome = converge(step, (Point.unmeasured(logits), logits), max_steps=max_steps, valid=valid)
    return outcome._replace(state=outcome.state[0])
