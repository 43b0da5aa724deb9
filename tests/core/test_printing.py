import jax
import jax.numpy as jnp

import telicjax as tx


def project(mean, **options):
    die = tx.FiniteExperiences(jnp.log(jnp.full(6, 1 / 6)), jnp.arange(1, 7))
    return tx.project(die, tx.TelicState(mean), **options)


def test_a_solved_result_prints_its_status_and_numbers():
    text = repr(project(4.5))
    assert "CONVERGED" in text and "distance = 0.1782" in text and len(text.splitlines()) <= 4


def test_an_unsolved_result_shows_no_distance_and_says_what_to_try():
    result = project(4.5, max_steps=1)
    assert jnp.isnan(result.distance) and 0 <= result.last_distance < 0.1782
    assert "STEP_LIMIT" in str(result) and "max_steps" in str(result) and "distance" not in str(result)


def test_a_batch_prints_counts_and_the_range_of_its_solved_lanes():
    text = repr(jax.vmap(project)(jnp.array([3, 4, 4, 4, 4.5, 7, 8, jnp.nan])))
    assert "5 CONVERGED, 2 INFEASIBLE, 1 INVALID_INPUT" in text and "distance = 0 to 0.1782" in text


def test_shapes_and_traced_results_print_too():
    texts = []
    shapes = jax.eval_shape(lambda mean: texts.append(repr(result := project(mean))) or result, 4.5)
    assert texts == [repr(shapes)] == ["Projection(...)"]
