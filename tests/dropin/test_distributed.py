"""DDP and FSDP2 in two local gloo processes, against one process that sees every whole batch."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.dropin.cases import Everything, assert_close, assert_equal
from tests.dropin.two_processes import Weighted, fresh, read_state, sparse_chain, state_maker, train

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    done = subprocess.run(
        [sys.executable, "-m", *torchrun, "-m", "tests.dropin.two_processes", folder],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize(
    ("run", "make"),
    [
        ("ddp", Everything),
        ("ddp_sparse", sparse_chain),
        ("ddp_state", state_maker),
        ("fsdp", Everything),
        ("fsdp_state", state_maker),
        ("fsdp_bfloat16", Weighted),
    ],
)
def test_two_processes_learn_what_one_does(ranks, kernels, run, make):
    start, model = fresh(make).state_dict(), fresh(make)
    train(model, **{"head": read_state} if make is state_maker else {})
    (found, passes), (other, _) = (rank[run] for rank in ranks)
    assert min(passes, kernels.taken()[1]) > 0  # half a batch may take another algebra
    assert_equal(found, other)
    for key, expected in model.state_dict().items():
        # Compare what was learnt, to the rounding of the parameter that it was added to.
        change = (expected - start[key]).norm()
        allowed = (5e-2 if run == "fsdp_bfloat16" else 2e-5) * change + 2e-7 * expected.norm()
        assert change > 5 * allowed, key
        assert (found[key] - expected).norm() <= allowed, key


def test_shards_start_from_the_meta_device(ranks):
    started = ranks[0]["started"]
    for key, expected in Everything().state_dict().items():
        if key.startswith("layers"):
            assert 0.6 * expected.norm() <= started[key].norm() <= expected.norm() / 0.6, key


def test_a_sharded_checkpoint_comes_back(ranks):
    assert_close(ranks[0]["restored"], ranks[0]["fsdp"][0], 0)
