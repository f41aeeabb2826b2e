"""Training steps that run alike on two ranks and, with the batches joined, in one process.

As a script it is one rank: `parallel_cases.py FOLDER RANK` saves what each case gave.
"""

import gc
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from training_support import CPU, config_of, precision

import mlbench
from mlbench.core.errors import Skip
from mlbench.worker.optimizer import OptimizerFactory
from mlbench.worker.setup import instantiate, workload_class
from mlbench.workloads.batches import map_tensors
from mlbench.workloads.training_step import TrainingStep

STEPS = 3
WAYS = ("ddp", "fsdp")
PLAIN_SGD = {"_target_": "torch.optim.SGD", "lr": 0.1}
ADAMW = {"_target_": "torch.optim.AdamW", "lr": 0.01}


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def rows(first=4):
    """Eight samples, of which the first rank has `first`."""
    generator = torch.Generator().manual_seed(1)
    batch = torch.randn(8, 2, 6, generator=generator), torch.randint(5, (8,), generator=generator)
    if not dist.is_initialized():
        return batch
    return tuple(tensor.tensor_split([first])[rank()] for tensor in batch)


class Net(nn.Module):
    """Its sizes are odd, so shards are uneven. A layer's output is a view, changed in place."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(6, 7)
        self.blocks = nn.ModuleList(nn.Linear(7, 7) for _ in range(3))
        self.head = nn.Linear(7, 5)

    def forward(self, x):
        x = self.stem(x)
        for block in self.chosen():
            x = block(x).tanh_()
        return self.head(x.mean(1))

    def chosen(self):
        return self.blocks


def plain():
    return Net(), rows(), F.cross_entropy


def uneven():
    return Net(), rows(first=3), F.cross_entropy


def summed():
    return Net(), rows(first=3), nn.CrossEntropyLoss(reduction="sum")


def tied():
    net = Net()
    net.blocks[2].weight = net.blocks[0].weight
    return net, rows(), F.cross_entropy


def frozen():
    net = Net()
    net.stem.requires_grad_(False)
    net.blocks[1].weight.requires_grad_(False)
    return net, rows(), F.cross_entropy


def unused():
    net = Net()
    net.chosen = lambda: [net.blocks[0], net.blocks[2]]
    net.spare = nn.Linear(3, 3)
    return net, rows(), F.cross_entropy


def loss_calls_a_part():
    net = Net()
    net.critic = nn.Linear(5, 1)  # one row, so the second rank's shard is empty
    return net, rows(), lambda out, y: F.cross_entropy(out, y) + net.critic(out).square().mean()


def loss_reads_a_layer():
    net = Net()
    return net, rows(), lambda out, y: F.cross_entropy(out, y) + net.blocks[0].weight.square().sum()


def loss_keeps_a_weight():
    net = Net()
    weight = net.head.weight
    return net, rows(), lambda out, y: F.cross_entropy(out, y) + weight.square().sum()


def routed():
    """The first four samples pass through one block, and the rest through another."""
    net, (x, y) = Net(), rows()
    x[:, :, 0] = rank() if dist.is_initialized() else (torch.arange(8) // 4)[:, None]

    def forward(x):
        return torch.stack([net.head(net.blocks[int(s[0, 0])](net.stem(s))).mean(0) for s in x])

    net.forward = forward
    return net, (x, y), F.cross_entropy


def reentrant():
    net = Net()

    def checkpointed(block, x):
        return checkpoint(block, x, use_reentrant=True).clone()

    net.chosen = lambda: [partial(checkpointed, block) for block in net.blocks]
    return net, rows(), F.cross_entropy


def overflowing():
    """One gradient overflows, in a row that only the second rank holds under FSDP."""
    net = Net()

    def overflow(gradient):
        return gradient.index_fill(0, torch.tensor(4), torch.inf)

    def loss(out, y):
        bias = net.head.bias.clone()
        bias.register_hook(overflow)
        return F.cross_entropy(out + bias, y)

    return net, rows(), loss


def from_function(build, parallel, optimizer=PLAIN_SGD, kind="fp32", **settings):
    torch.manual_seed(0)
    return mlbench.training(build)(
        **{"clip_norm": None} | settings,
        device=CPU,
        precision=precision(kind),
        optimizer=OptimizerFactory(optimizer),
        parallel=parallel,
    )


def built_in(overrides, parallel):
    config = config_of(*overrides)
    torch.manual_seed(0)
    model = instantiate(config["model"])
    if hasattr(model, "expert"):  # it starts at zero, which would leave the rest no gradient
        nn.init.normal_(model.expert.action_out.weight)
    own = {key: value for key, value in config["workload"].items() if key != "_target_"}
    return workload_class(config, None)(
        **own | config["sweep"],
        model=model,
        device=CPU,
        precision=precision(),
        optimizer=OptimizerFactory(PLAIN_SGD),
        compile=False,
        parallel=parallel,
    )


def _optimizer(name):
    """With the kernels for many tensors at once, which are the default on CUDA."""
    config = config_of(f"optimizer={name}")["optimizer"] | {"lr": 0.01}
    has_kernels = name != "lion" or torch.__version__ >= "2.13"  # for shards
    return config if name in ("muon", "adafactor") else config | {"foreach": has_kernels}


_LM = ("workload=lm_train", "model=minimind_tiny", "sweep.batch_size=2", "sweep.seq_len=8")
_VLA = ("workload=vla_train", "model=tinyvla_tiny", "model.image_size=32", "sweep.batch_size=1")
_VLA += ("sweep.accumulate=1", "sweep.freeze_vision=false", "workload.instruction_tokens=2")
_BUILDS = (plain, uneven, summed, tied, frozen, unused, routed, reentrant)
_BUILDS += (loss_calls_a_part, loss_reads_a_layer, loss_keeps_a_weight)
BUILT_IN = {
    "lm": partial(built_in, _LM),
    "lm_checkpointed": partial(built_in, (*_LM, "sweep.checkpointing=true", "sweep.accumulate=2")),
    "vla": partial(built_in, _VLA),
}
CASES = {
    **{build.__name__: partial(from_function, build) for build in _BUILDS},
    "accumulated": partial(from_function, uneven, accumulate=2),
    "unused_accumulated": partial(from_function, unused, accumulate=2),
    "clipped": partial(from_function, plain, clip_norm=0.01),
    "adamw": partial(from_function, plain, optimizer=ADAMW | {"foreach": True}),
    "fp16": partial(from_function, plain, kind="fp16", clip_norm=0.1),
    "overflow": partial(from_function, overflowing, kind="fp16"),
    "overflow_fused": partial(
        from_function, overflowing, kind="fp16", optimizer=ADAMW | {"fused": True}
    ),
    **{
        name: lambda parallel, name=name: from_function(plain, parallel, _optimizer(name))
        for name in ("lion", "nadamw", "sgd", "muon", "adafactor")
    },
    "sophia": partial(
        from_function,
        uneven,
        accumulate=2,
        # So large a rho that no update is clipped, and the curvature's size shows in each.
        optimizer={"_target_": "mlbench.optim.sophia.SophiaG", "lr": 0.1, "rho": 1e4}
        | {"foreach": True},
    ),
    **BUILT_IN,
}


def whole_weights(model):
    whole = (getattr(p, "full_tensor", p.clone)() for p in model.parameters())
    return torch.cat([tensor.detach().flatten() for tensor in whole])


def outcome(name, parallel="ddp", batches=None):
    """`batches` are the ranks', which replace the batch that a built-in workload draws."""
    workload = CASES[name](parallel)
    if name == "vla":
        workload.batch["noise"].normal_()
        workload.batch["t"].uniform_()
    found = {"first": whole_weights(workload.model), "output": workload.output()}
    if name in BUILT_IN:
        found["batches"] = map_tensors(torch.clone, workload._micro_batches)
    if batches:
        workload._micro_batches, workload._weights = [_joined(batches)], [1.0]
    # Sophia's labels are drawn at random, and differently by each rank.
    with mock.patch("torch.multinomial", lambda odds, _: odds.argmax(-1, keepdim=True)):
        for _ in range(STEPS):
            TrainingStep.step(workload)  # vla_train's own would draw new noise
    found |= {"facts": workload.facts(), "warnings": workload.warnings()}
    return found | {"last": whole_weights(workload.model)}


def _joined(batches):
    if isinstance(batches[0], dict):
        return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    return torch.cat(batches)


def reductions_in_a_step(accumulate):
    """How often DDP averages gradients, for a model that fills one bucket."""
    workload, calls = from_function(plain, "ddp", accumulate=accumulate), []
    workload.step()

    def count(_, bucket):
        calls.append(bucket)
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    workload.ranks._wrapped.register_comm_hook(None, count)
    workload.step()
    return len(calls)


def drawn_batch():
    def build():
        return Net(), (torch.randn(4, 2, 6), torch.randint(5, (4,))), F.cross_entropy

    return from_function(build, "ddp")._micro_batches[0][0]


def main(folder, own_rank):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=own_rank, world_size=2, timeout=timedelta(seconds=120)
    )
    gc.freeze()  # or each collection would walk the libraries
    found = {"reductions": reductions_in_a_step(accumulate=4), "drawn": drawn_batch()}
    for name in CASES:
        for parallel in WAYS:
            try:
                found[name, parallel] = outcome(name, parallel)
            except Skip as skip:
                found[name, parallel] = {"skipped": str(skip)}
    torch.save(found, folder / f"{own_rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
