"""A sweep in a process of its own: `worker.py OUT [COORDINATOR PROCESS]`. It prints the result as JSON."""

import json
import os
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import telicjax as tx

AXES = {"mean": np.linspace(1.5, 6.5, 11), "bias": np.linspace(-1, 1, 3)}


def point(mean, bias, key):
    faces = jnp.arange(1.0, 7)
    result = tx.project(
        tx.FiniteExperiences(jax.nn.log_softmax(bias * faces), faces), tx.TelicState(mean, mean)
    )
    return {"distance": result.distance, "status": result.status, "draw": jax.random.uniform(key)}


def run(**options):
    return tx.sweep(point, AXES, key=jax.random.key(7), progress=False, **options)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    if sys.argv[2:]:
        tx.join_hosts(sys.argv[2], 2, int(sys.argv[3]), timeout=10)
    # A slow disk gives the tests time to kill the sweep in the middle of writing a chunk.
    flush = os.fsync
    os.fsync = lambda descriptor: (time.sleep(0.1), flush(descriptor))
    print(json.dumps(run(out=sys.argv[1], chunk_size=4).to_dict()["data_vars"]))
