"""What `test_distributed.py` runs under torchrun: each process trains on half of every batch."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import qlayers as ql
from qlayers.backends import native
from tests.dropin.cases import D, Everything, G, V, ids, loss_of

STEPS, RATE = 3, 0.05


class Weighted(nn.Module):
    """Real weights travel inside the states, where FSDP's mixed precision casts them."""

    def __init__(self):
        super().__init__()
        self.embedding = ql.ComplexEmbedding(V, D)
        self.measurement = ql.Measurement(D, G)

    def forward(self, words):
        kets, weights = self.embedding(words), (words + 1) / 4
        whole, windows = (ql.functional.mix(kets, weights, window=window) for window in (None, 2))
        return self.measurement(whole) + self.measurement(windows).mean(1)


def fresh(model_type=Everything):
    torch.manual_seed(0)
    model = model_type()
    for module in model.modules():
        if hasattr(module, "amplitude"):  # gradients of kets as short as the default ones would swamp plain SGD
            nn.init.normal_(module.amplitude)
    return model


def sparse_chain():
    return nn.Sequential(ql.ComplexEmbeddingBag(V, D, 0, sparse=True), ql.Measurement(D, G))


def train(model, share=slice(None), head=lambda output: output):
    optimiser = torch.optim.SGD(model.parameters(), RATE)
    torch.manual_seed(1)
    for _ in range(STEPS):
        words = ids(8, 7)[share]
        optimiser.zero_grad()
        (loss_of(head(model(words))) / len(words)).backward()
        optimiser.step()


def state_maker():
    return nn.Sequential(ql.ComplexEmbedding(V, D), ql.Mixture(), ql.Unitary(D))


def read_state(state):
    return state.to_dense().real


def shard(model, **options):
    """Make each layer a unit of its own, which frees its parameters as soon as it has returned its state."""
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in [*(x for x in model.modules() if list(x.parameters(recurse=False))), model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def whole_state(model):
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def main(folder):
    dist.init_process_group("gloo")
    share, results, kernel = slice(dist.get_rank(), None, 2), {}, native.execute
    passes = []
    native.execute = lambda program, *arguments: passes.append(program) or kernel(program, *arguments)

    def run(name, model, **options):
        passes.clear()
        train(model, share, **options)
        results[name] = whole_state(model), len(passes)
        return model

    run("ddp", DistributedDataParallel(fresh()))
    run("ddp_sparse", DistributedDataParallel(fresh(sparse_chain)))
    run("ddp_state", DistributedDataParallel(fresh(state_maker), find_unused_parameters=True), head=read_state)
    run("fsdp_state", shard(fresh(state_maker)), head=read_state)
    run("fsdp_bfloat16", shard(fresh(Weighted), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)))
    checkpoint.save(get_model_state_dict(run("fsdp", shard(fresh()))), checkpoint_id=folder / "sharded")

    with torch.device("meta"):
        restored = Everything()
    shard(restored).to_empty(device="cpu")
    for module in restored.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    results["started"] = whole_state(restored)
    state = get_model_state_dict(restored)
    checkpoint.load(state, checkpoint_id=folder / "sharded")
    set_model_state_dict(restored, state)
    results["restored"] = whole_state(restored)
    torch.save(results, folder / f"{dist.get_rank()}.pt")
    dist.barrier()
    os._exit(0)  # gloo's threads sometimes abort an ordinary exit


if __name__ == "__main__":
    main(Path(sys.argv[1]))
