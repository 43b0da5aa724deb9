"""The one implicit-differentiation rule: derivatives of a solution come from its optimality condition."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from telicjax.core.status import Status

OnFailure = Literal["nan", "zero"]


def _solution_itself(solution: PyTree, _: PyTree) -> PyTree:
    return solution


class Rule(NamedTuple):
    """How a solver's output depends on its inputs `args`. No function here may close over a traced value.

    Attributes:
        condition: `(solution, args) -> residual`, shaped like the solution and zero at it.
        solve: `(jacobian, rhs, solution, args) -> x` with `jacobian(x) = rhs`, where `jacobian` applies the
            derivative of the condition in the solution. `core.linear` has general ones.
        read: `(solution, args) -> value`, the output to differentiate; by default the solution.
        stationary: whether `read` has zero derivative in the solution, as an optimal value does. Its first
            derivative then needs no linear solve (the envelope theorem), and its second is still exact.
    """

    condition: Callable[[PyTree, PyTree], PyTree]
    solve: Callable[[Callable[[PyTree], PyTree], PyTree, PyTree, PyTree], PyTree]
    read: Callable[[PyTree, PyTree], PyTree] = _solution_itself
    stationary: bool = False


def implicit[Value](
    rule: Rule,
    value: Value,
    solution: PyTree,
    args: PyTree,
    *,
    status: Int[Array, ""],
    on_failure: OnFailure = "nan",
) -> Value:
    """Return `value`, which is `rule.read(solution, args)`, with its derivatives of every order in `args`.

    Nothing is computed unless a derivative is asked for. An infeasible lane has zero derivative. PyTree other
    unsolved lane has NaN, or zero with `on_failure="zero"`.
    """
    if on_failure not in ("nan", "zero"):
        raise ValueError(f'on_failure must be "nan" or "zero", not {on_failure!r}')
    value, solution = jax.lax.stop_gradient((value, solution))
    return _attach(value, solution, args, status, rule=rule, on_failure=on_failure)


def detach[Value](tree: Value) -> Value:
    """`stop_gradient` for trees that also hold functions or other static values."""
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if eqx.is_array(leaf) else leaf, tree)


@eqx.filter_custom_jvp
def _attach(
    value: PyTree, solution: PyTree, args: PyTree, status: Array, *, rule: Rule, on_failure: OnFailure
) -> PyTree:
    return value


@_attach.def_jvp
def _attach_jvp(
    primals: tuple, tangents: tuple, *, rule: Rule, on_failure: OnFailure
) -> tuple[PyTree, PyTree]:
    value, solution, args, status = primals
    solved = status == Status.CONVERGED
    silent = (status == Status.INFEASIBLE) | (~solved & (on_failure == "zero"))

    def gate(tangent: Array) -> Array:
        # A select, on the way in and out, is what keeps this lane's NaN from parameters it shares.
        if not eqx.is_inexact_array(tangent):
            return tangent
        return jnp.where(silent, 0, tangent * jnp.where(solved | silent, 1, jnp.nan).astype(tangent.dtype))

    # Calling the rule again, rather than using the bare values, is what makes higher orders right.
    value = _attach(value, solution, args, status, rule=rule, on_failure=on_failure)
    root = Rule(rule.condition, rule.solve)
    solution = _attach(solution, solution, args, status, rule=root, on_failure=on_failure)

    d_args = jax.tree.map(gate, tangents[2])
    if not jax.tree.leaves(d_args):
        return value, jax.tree.map(lambda _: None, value)
    if rule.stationary:
        _, d_value = eqx.filter_jvp(lambda args: rule.read(solution, args), (args,), (d_args,))
    else:
        _, rhs = eqx.filter_jvp(lambda args: rule.condition(solution, args), (args,), (d_args,))
        rhs = jax.tree.map(lambda x, r: jnp.zeros_like(x) if r is None else -r, solution, rhs)
        _, jacobian = jax.linearize(lambda solution: rule.condition(solution, args), solution)
        d_solution = rule.solve(jacobian, rhs, solution, args)
        _, d_value = eqx.filter_jvp(rule.read, (solution, args), (d_solution, d_args))
    return value, jax.tree.map(gate, d_value)
