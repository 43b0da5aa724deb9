"""Running an elimination plan for all goals at once."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from telicjax.core.arrays import gather
from telicjax.numerics.linear.elimination_plan import ONE, Plan, Program
from telicjax.numerics.loop import largest_of_lanes


def factorize(plan: Plan, leaving: Float[Array, "S G"], moving: Float[Array, "N S G"]) -> Array:
    """The factors of `I - P`, from the chances to leave the system and to move to each neighbour."""
    return _run(plan.factor, [leaving, moving.reshape(-1, leaving.shape[1])], None)


def substitute(plan: Plan, factors: Array, rhs: Float[Array, "S G"], *, transposed: bool) -> Array:
    """Solve `(I - P) x = rhs`, or its transpose."""
    program = plan.solve_transposed if transposed else plan.solve
    return gather(_run(program, [rhs], factors), program.outputs) * gather(factors, plan.factor.outputs)


def _run(program: Program, inputs: list[Array], factors: Array | None) -> Array:
    *_, fields, width = program.code.shape
    blocks = jnp.asarray(program.code)

    def store(rows: Array, results: Array, at: ArrayLike) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(rows, results, at, 0, allow_negative_indices=False)

    def batch(carry: tuple, code: Array) -> tuple[tuple, None]:
        # Results are stored a turn late: XLA does not vectorize arithmetic that it has fused with a store.
        rows = store(*carry)
        source = rows if factors is None else factors
        total = gather(rows, code[0])
        for term in range(2, fields, 3):
            left, pivot = gather(source, code[term]), gather(source, code[term + 1])
            total += left * pivot * gather(rows, code[term + 2])
        if factors is None:
            total = jnp.where(code[1][:, None] == 1, 1 / total, total)
        return (rows, total, carry[2] + width), None

    # Stores into zeros compile to plain copies, where a padded concatenation tests every index.
    rows = jnp.zeros((2 + sum(map(len, inputs)) + program.rows, inputs[0].shape[1]), inputs[0].dtype)
    filled = ONE
    for part in (jnp.ones_like(rows[:1]), *inputs):
        rows, filled = store(rows, part, filled), filled + len(part)
    start = (rows, inputs[-1][-width:], jnp.int32(filled - width))

    def block(index: ArrayLike, carry: tuple) -> tuple:
        code = jax.lax.dynamic_index_in_dim(blocks, index, keepdims=False, allow_negative_indices=False)
        return jax.lax.scan(batch, carry, code)[0]

    # Padding does nothing, so under `vmap` every lane can run as long as the longest.
    used = 1 if program.used is None else largest_of_lanes(jnp.asarray(program.used))
    return store(*jax.lax.fori_loop(0, used, block, start))
