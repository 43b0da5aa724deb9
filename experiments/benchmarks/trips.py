"""How many trips each solver's loops make in a row, which bounds its time on a GPU. It needs no GPU."""

import functools
import itertools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal

import telicjax as tx
from experiments.benchmarks.cases import CASES
from experiments.benchmarks.interfaces import Timings
from telicjax.core import widths
from telicjax.numerics.linear.elimination_plan import elimination_plan
from telicjax.sweeps.program import equations

COLUMNS = ["solver", "size", "trips, shaped for a CPU", "for a GPU", "of which wait for the host", "nesting"]


class Trips(NamedTuple):
    all: int
    waits: int
    nesting: int


def trips(function, *args):
    """Run the function, and count the trips of every loop in it."""
    arrays, rest = eqx.partition(args, eqx.is_array)
    program = jax.make_jaxpr(lambda arrays: function(*eqx.combine(arrays, rest)))(arrays)
    counts = jax.jit(lambda leaves: _counted(program, *leaves)[1])(jax.tree.leaves(arrays))
    return Trips(*map(int, counts), _nesting(program))


def _is_loop(equation):
    return equation.primitive.name == "while" or (
        equation.primitive.name == "scan" and equation.params["length"] > 1
    )


def _inner(equation):
    """The programs that an operation runs. Those of its derivatives do not count."""
    if "jaxprs" in equation.params:
        return [equation.params["jaxprs"].solve]
    values = [value if isinstance(value, tuple) else (value,) for value in equation.params.values()]
    return [value for value in itertools.chain(*values) if isinstance(value, Jaxpr)]


def _nesting(jaxpr):
    depths = (_is_loop(step) + max(map(_nesting, _inner(step)), default=0) for step in jaxpr.eqns)
    return max(depths, default=0)


def _counted(jaxpr, *args):
    """The outputs, with the trips made and those of them whose number is not known beforehand."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *args], strict=True))
    total = jnp.zeros(2, jnp.int32)

    def read(atom):
        return atom.val if isinstance(atom, Literal) else values[atom]

    for step in jaxpr.eqns:
        inputs = list(map(read, step.invars))
        if any(map(_is_loop, [step, *equations(_inner(step))])):
            outputs, counts = _RULES.get(step.primitive.name, _call)(step, inputs)
            total += counts
        else:
            outputs = step.primitive.bind(*inputs, **step.primitive.get_bind_params(step.params))
            outputs = outputs if step.primitive.multiple_results else [outputs]
        values.update(zip(step.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars)), total


def _call(step, inputs):
    return _counted(*_inner(step), *inputs)


def _while(step, inputs):
    first, second = np.cumsum([step.params["cond_nconsts"], step.params["body_nconsts"]])

    def body(carry):
        outputs, counts = _counted(step.params["body_jaxpr"], *inputs[first:second], *carry[0])
        return outputs, carry[1] + counts + 1

    def going(carry):
        return _counted(step.params["cond_jaxpr"], *inputs[:first], *carry[0])[0][0]

    def batched_body(carry):
        # Under `vmap` the condition may have a lane's axis, and finished lanes keep their values.
        on, (outputs, counts) = going(carry), body(carry)
        pairs = zip(outputs, carry[0], strict=True)
        return [jnp.where(on.T, new.T, old.T).T if on.ndim else new for new, old in pairs], counts

    start = inputs[second:], jnp.zeros(2, jnp.int32)
    return jax.lax.while_loop(lambda carry: jnp.any(going(carry)), batched_body, start)


def _scan(step, inputs):
    jaxpr, length = step.params["jaxpr"], step.params["length"]
    sliced = [np.ndim(x) > v.aval.ndim for x, v in zip(inputs, jaxpr.invars, strict=True)]
    carried = sum(a.aval.ndim == b.aval.ndim for a, b in zip(step.outvars, jaxpr.outvars, strict=True))
    end = len(inputs) - sum(sliced)

    def body(carry, xs):
        outputs, counts = _counted(jaxpr, *inputs[: end - carried], *carry[0], *xs)
        return (outputs[:carried], carry[1] + counts), outputs[carried:]

    start = inputs[end - carried : end], jnp.array([length * (length > 1), 0], jnp.int32)
    (last, counts), stacked = jax.lax.scan(body, start, inputs[end:], length, step.params["reverse"])
    return [*last, *stacked], counts


def _cond(step, inputs):
    branches = [functools.partial(_counted, branch) for branch in step.params["branches"]]
    return jax.lax.switch(inputs[0], branches, *inputs[1:])


def _linear_solve(step, inputs):
    lengths = step.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    return _call(step, inputs[start : start + lengths.solve] + inputs[sum(lengths) :])


_RULES = {"while": _while, "scan": _scan, "cond": _cond, "custom_linear_solve": _linear_solve}


def of_solver(name):
    counts = []
    for wide in False, True:
        with widths.forced(wide=wide):
            size, solve, setting, data, interfaces = CASES[name](10)
            if "jit" not in interfaces:
                return
            counts.append(trips(solve, np.float32(setting), data))
    yield Timings([f"`{name}`", size, *(f"{count:,}" for count in (counts[0].all, *counts[1]))])


def evaluation():
    """One factorization with both substitutions, beside the least trips that any width allows."""
    env, counts = tx.GridWorld.rooms(8, 8, 7).environment, []
    policy = tx.TabularPolicy.uniform(env.n_states, 4)
    for wide in False, True:
        with widths.forced(wide=wide):
            tasks = tx.TaskFamily.navigation(env, np.arange(0, env.n_states, 51))
            counts.append(trips(jax.grad(lambda p, t=tasks: tx.lagrangian(p, t, beta=1.0)), policy))
    depth = sum(program.code.shape[1] for program in elimination_plan(tasks.graph, 2**14))
    size = f"{env.n_states:,} states, depth {depth}"
    yield Timings(["`grad(lagrangian)`", size, *(f"{count:,}" for count in (counts[0].all, *counts[1]))])


JOBS = {"evaluation": evaluation} | {name: functools.partial(of_solver, name) for name in CASES}
