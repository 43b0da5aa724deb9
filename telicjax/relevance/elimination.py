"""Running an elimination plan for all goals at once."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from telicjax.relevance.elimination_plan import Plan, Program


def factorize(
    plan: Plan, leaving: Float[Array, "S G"], moving: Float[Array, "N S G"]
) -> Float[Array, "rows G"]:
    """The factors of `I - P`, from the chances to leave the system and to move to each neighbour."""
    return _run(plan.factor, [leaving, moving.reshape(-1, leaving.shape[1])], None)


def substitute(
    plan: Plan, factors: Float[Array, "rows G"], rhs: Float[Array, "S G"], *, transposed: bool
) -> Float[Array, "S G"]:
    """Solve `(I - P) x = rhs`, or its transpose."""
    program = plan.solve_transposed if transposed else plan.solve
    return take(_run(program, [rhs], factors), program.outputs) * take(factors, plan.factor.outputs)


def take(rows: Array, index: ArrayLike) -> Array:
    """`rows[index]` for indices known to be in range."""
    return rows.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _run(program: Program, inputs: list[Array], factors: Array | None) -> Array:
    batches, fields, width = program.code.shape
    one = jnp.ones_like(inputs[0][:1])
    given = jnp.concatenate([jnp.zeros_like(one), one, *inputs])

    def store(rows: Array, results: Array, at: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(rows, results, at, 0, allow_negative_indices=False)

    def batch(carry: tuple, code: Array) -> tuple[tuple, None]:
        # Results are stored a turn late: XLA does not vectorize arithmetic that it has fused with a store.
        rows = store(*carry)
        source = rows if factors is None else factors
        total = take(rows, code[0])
        for term in range(2, fields, 3):
            total += take(source, code[term]) * take(source, code[term + 1]) * take(rows, code[term + 2])
        if factors is None:
            total = jnp.where(code[1][:, None] == 1, 1 / total, total)
        return (rows, total, carry[2] + width), None

    rows = jnp.pad(given, ((0, batches * width), (0, 0)))
    start = (rows, given[-width:], jnp.int32(len(given) - width))
    return store(*jax.lax.scan(batch, start, jnp.asarray(program.code))[0])
