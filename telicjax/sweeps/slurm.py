"""A task's place in a Slurm step.

JAX's own reading gives a task the one GPU of its index on the node, whatever it was allotted, and does not
tell us the coordinator's address, without which that listens on every interface.
"""

import math
import re
from collections.abc import Mapping


def slurm_task(env: Mapping[str, str]) -> tuple[str, int, int, list[int] | None]:
    """The coordinator's address, the number of tasks, this one's index, and its GPUs or `None` for all."""
    try:
        tasks = int(env["SLURM_STEP_NUM_TASKS"])
        return _coordinator(env), tasks, int(env["SLURM_PROCID"]), _gpus(env, tasks)
    except KeyError as error:
        raise ValueError(f"Slurm has not set {error}; give coordinator, processes and process") from None


def _coordinator(env: Mapping[str, str]) -> str:
    if address := env.get("JAX_COORDINATOR_ADDRESS"):
        return address
    # The first node of a list such as "rack[1-2]-gpu[007,010-012],other", and the port that JAX would pick.
    host = re.sub(r"\[(\d+).*?\]", r"\1", env["SLURM_STEP_NODELIST"]).partition(",")[0]
    return f"{host}:{env.get('JAX_COORDINATOR_PORT') or 2**16 - 2**12 + int(env['SLURM_JOB_ID']) % 2**12}"


def _gpus(env: Mapping[str, str], tasks: int) -> list[int] | None:
    """Places among the visible GPUs. Tasks that see the same ones divide them evenly."""
    neighbours = _tasks_on_node(env, tasks)
    if neighbours == 1 or env.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    place = int(env["SLURM_LOCALID"])
    seen = _length(env.get("CUDA_VISIBLE_DEVICES") or env.get("ROCR_VISIBLE_DEVICES"))
    on_node = max(seen, _length(env.get("SLURM_STEP_GPUS")), int(env.get("SLURM_GPUS_ON_NODE", 0)))
    if not on_node:
        return [place]
    asked = re.search(r"(\d+)$", env.get("SLURM_GPUS_PER_TASK", "")) or re.search(
        r"gres/gpu[^,]*[=:](\d+)(,|$)", env.get("SLURM_TRES_PER_TASK", "")
    )
    share, seen = int(asked[1]) if asked else max(1, on_node // neighbours), seen or on_node
    return None if share >= seen else [(place * share + k) % seen for k in range(share)]


def _tasks_on_node(env: Mapping[str, str], tasks: int) -> int:
    if not (layout := env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE")):
        return math.ceil(tasks / int(env.get("SLURM_STEP_NUM_NODES", 1)))
    # As in "4(x2),1": four tasks on each of two nodes, and one on a third.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", layout)
    by_node = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    return by_node[int(env.get("SLURM_NODEID", 0))]


def _length(listed: str | None) -> int:
    return len(listed.split(",")) if listed else 0
