"""Van Dijk and Polani's iteration, `π ∝ p(a|g)^α p(a|s)^(1-α) exp(β U)`, which is not a minimization."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from telicjax.core.status import verdict
from telicjax.mdp.evaluation import evaluate
from telicjax.mdp.process import log_softmax, sum_actions
from telicjax.numerics.loop import Outcome, converge
from telicjax.relevance.solver.objective import Objective, Point, Problem, marginals_of

_DAMPING = 0.5
_LONGEST_SKIP = 100
_State = tuple[Point, Array, Array]


def update(objective: Objective, probs: Float[Array, "A S G"]) -> tuple[Float[Array, "A S G"], Array, Array]:
    """The log-probabilities after one undamped iteration, and the log prior and values behind them."""
    process = objective.process
    _, values = evaluate(process, objective.links, probs)
    prior = marginals_of(process.weights, probs).log_prior(objective.alpha)
    advantage = process.action_values(values) - values[None]
    return log_softmax(prior + objective.beta * advantage, process.allowed), prior, values


def iterate(problem: Problem, objective: Objective, logits: Array, needed: ArrayLike) -> Outcome[Point]:
    """Seek a fixed point. The residual is the mean squared Hellinger distance to the update, times 1000."""
    allowed, weights, settings = objective.process.allowed, objective.process.weights, problem.settings
    floor = 0.8 * jnp.log(jnp.finfo(logits.dtype).tiny)

    def step(state: _State) -> tuple[_State, Array, Array]:
        _, logits, last_move = state
        log_probs = jnp.where(allowed, jnp.maximum(log_softmax(logits, allowed), floor), -jnp.inf)
        probs = jnp.exp(log_probs)
        target, prior, values = update(objective, probs)
        # Pairs of no weight count as well, since others pass through them.
        move = jnp.sqrt((weights + 1 / weights.size) / 2)[None] * (jnp.exp(target / 2) - jnp.sqrt(probs))
        size, last_size, overlap = jnp.sum(move**2), jnp.sum(last_move**2), jnp.sum(move * last_move)
        # Moves that shrink along one line are a geometric series, whose sum skips to the same fixed point.
        geometric = (overlap / size * overlap / last_size > 0.9999) & (overlap > 0) & (overlap < last_size)
        skip = jnp.minimum(last_size / (last_size - overlap), _LONGEST_SKIP)
        length = _DAMPING * jnp.where(geometric, skip, 1)
        logits = log_probs + length * jnp.where(allowed, target - log_probs, 0)
        information = jnp.sum(weights * sum_actions(probs * jnp.where(allowed, log_probs - prior, 0)))
        utility = jnp.sum(weights * values)
        point = Point(log_probs, values, utility, information - objective.beta * utility)
        return (point, logits, move), 1000 * size, verdict(1000 * size <= problem.tolerance)

    start = (Point.unmeasured(logits), logits, jnp.zeros_like(logits))
    outcome = converge(
        step, start, max_steps=settings.max_steps, valid=settings.valid & needed, vectorized=True
    )
    return Outcome(outcome.state[0], *outcome[1:])
