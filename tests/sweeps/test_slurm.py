"""What `join_hosts` asks of JAX in a Slurm step. JAX's call is replaced, so nothing listens or connects."""

import os

import jax
import pytest

import telicjax as tx

STEP = {
    "SLURM_JOB_ID": "4100",
    "SLURM_STEP_NODELIST": "node[07-08]",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_PROCID": "1",
    "SLURM_NODEID": "0",
    "SLURM_LOCALID": "1",
    "SLURM_GPUS_ON_NODE": "4",
    "CUDA_VISIBLE_DEVICES": "0,1,2,3",
}


@pytest.fixture
def join(monkeypatch):
    def joined(**changes):
        calls = []
        monkeypatch.setattr(os, "environ", STEP | changes)
        monkeypatch.setattr(jax.distributed, "initialize", lambda *args, **more: calls.append((args, more)))
        tx.join_hosts()
        return calls[0] if calls else None

    return joined


@pytest.mark.parametrize(
    ("layout", "changes", "gpus"),
    [
        ("1(x2)", {"SLURM_LOCALID": "0"}, None),
        ("4(x2)", {}, [1]),
        ("2(x2)", {}, [2, 3]),
        ("8(x2)", {"SLURM_LOCALID": "5"}, [1]),
        ("4,1", {"SLURM_NODEID": "1", "SLURM_LOCALID": "0"}, None),
        ("4(x2)", {"CUDA_VISIBLE_DEVICES": "0"}, None),
        ("2(x2)", {"CUDA_VISIBLE_DEVICES": "2,3"}, None),
        ("4(x2)", {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_LOCALID": "3"}, [1]),
        ("2(x2)", {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_ON_NODE": "2"}, [1]),
        (
            "2",
            {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_ON_NODE": "2", "SLURM_GPUS_PER_TASK": "a100:2"},
            None,
        ),
        ("2", {"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu:a100=1"}, [1]),
        ("4(x2)", {"JAX_LOCAL_DEVICE_IDS": "3"}, None),
    ],
)
def test_a_task_takes_its_own_gpus(join, layout, changes, gpus):
    _, options = join(SLURM_STEP_TASKS_PER_NODE=layout, **changes)
    assert (options["local_device_ids"], options["cluster_detection_method"]) == (gpus, "deactivate")


@pytest.mark.parametrize(
    ("changes", "address"),
    [
        ({}, "node07:61444"),
        ({"SLURM_STEP_NODELIST": "a,b[1-2]"}, "a:61444"),
        ({"SLURM_STEP_NODELIST": "rack[1-2]-gpu[007,010-012],other"}, "rack1-gpu007:61444"),
        ({"JAX_COORDINATOR_PORT": "7777"}, "node07:7777"),
        ({"JAX_COORDINATOR_ADDRESS": "127.0.0.1:7777"}, "127.0.0.1:7777"),
    ],
)
def test_the_coordinator_listens_on_the_jobs_address_only(join, changes, address):
    arguments, options = join(**changes)
    assert arguments == (address, 2, 1) and options["coordinator_bind_address"] == address


def test_a_lone_task_joins_nothing(join):
    assert join(SLURM_STEP_NUM_TASKS="1") is None
