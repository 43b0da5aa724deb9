"""The policy that takes the least information for its utility."""

from jaxtyping import ArrayLike, PRNGKeyArray

from telicjax.core.checks import require_count
from telicjax.numerics.implicit import OnFailure
from telicjax.policies.tabular import TabularPolicy
from telicjax.relevance.inputs import check, goal_last_logits, prepare
from telicjax.relevance.solution import RelevantInformation, report
from telicjax.relevance.solver.objective import Method, Weighting
from telicjax.relevance.solver.runs import MAX_STEPS, solve
from telicjax.worlds.tasks import TaskFamily


def relevant_information(
    tasks: TaskFamily,
    *,
    beta: ArrayLike,
    alpha: ArrayLike = 0.0,
    weighting: Weighting = "fixed",
    method: Method = "descent",
    initial: TabularPolicy | None = None,
    restarts: int | None = None,
    key: PRNGKeyArray | None = None,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    on_failure: OnFailure = "nan",
) -> RelevantInformation:
    """Minimize `α I(S;A|G) + (1 - α) I(G;A|S) - β E[V]` over policies `π(a|s, g)`.

    This is van Dijk and Polani, Eq. B.7, and at `alpha=1` their Eq. 4. At infinite beta it gives the optimal
    policy of least information, and the minimum is global. At finite beta it is a local one. The result is
    differentiable in `beta`, `alpha` and the arrays of `tasks`.

    Args:
        tasks: the task family.
        beta: the price of utility, in nats for each unit of reward, from 0 to infinity.
        alpha: from 0, where only the goal's information costs, to 1, where only the state's does.
        weighting: `"fixed"` takes the mean information under `p(g, s)`. `"visits"` sums it over the episodes
            that the policy makes from there, as in InfoBot and Distral; every minimum is then a local one.
        method: `"self_consistent"` is their iteration (Eq. B.9, corrected), which does not minimize.
        initial: a warm start, such as the solution at a nearby beta.
        restarts: descents to keep the best of; by default 4 from cold on a small table, else 1. Under
            visits, navigation at alpha 0 without slip or discount searches among starts, and needs only 1.
        key: draws the noise that breaks the symmetry of each cold start; fixed by default.
        tolerance: on the decrease still to come, over the excess; 1e-6 in float32 and 1e-16 in float64.
        max_steps: for each descent.
        on_failure: whether an unsolved lane's derivative is `"nan"` or `"zero"`.

    Examples:
        >>> tasks = tx.TaskFamily.navigation(tx.GridWorld.from_text("...").environment, [0, 2])
        >>> round(float(tx.relevant_information(tasks, beta=np.inf).information), 3)  # ln 2 in one state of 3
        0.231
        >>> along = tx.relevant_information(tasks, beta=np.inf, weighting="visits")
        >>> round(float(along.information), 3)  # ln 2 in the middle, which 2 episodes of 3 pass
        0.462
    """
    beta, alpha, settings = check(
        tasks, beta, alpha, on_failure, method, tolerance, max_steps, weighting=weighting
    )
    start = None if initial is None else goal_last_logits("initial", initial, tasks)
    restarts = None if restarts is None else require_count("restarts", restarts)

    problem = prepare(tasks, alpha, settings, method, weighting)
    outcome = solve(problem, beta, start, restarts, key)
    return report(problem, beta, outcome)
