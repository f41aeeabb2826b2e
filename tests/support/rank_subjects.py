"""Workloads that use the process group that mlbench gives them."""

import os
import signal
import socket
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import mlbench

MIB = 2**20


class Reducing:
    """Its last rank holds 8 MiB more than the rest, and only its first has periodic work."""

    counts = {"samples": 4}  # noqa: RUF012

    def __init__(self, parallel):
        self.parallel, self.steps = parallel, 0
        is_last = dist.get_rank() == dist.get_world_size() - 1 > 0
        self.held = torch.ones(2 * MIB if is_last else 1)

    def step(self):
        self.steps += 1
        counts = torch.tensor([self.steps, -self.steps])
        dist.all_reduce(counts, dist.ReduceOp.MAX)
        assert counts.tolist() == [self.steps, -self.steps]
        if dist.get_rank() == 0 and self.steps % 7 == 0:
            with mlbench.phase("save", every=7):
                torch.ones(4) @ torch.ones(4)

    def output(self):
        total = torch.ones(1)
        dist.all_reduce(total)
        return total

    def facts(self):
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
        seen = [None] * dist.get_world_size()
        dist.all_gather_object(seen, " ".join(os.environ[name] for name in names))
        sockets = psutil.Process().net_connections("inet")
        addresses = " ".join(sorted({one.laddr.ip for one in sockets}))
        return {"seen": ", ".join(seen), "given": self.parallel, "addresses": addresses}


class Temporaries:
    """DDP over 2 MiB of weights, and a collective on 4 MiB that nothing else holds."""

    def __init__(self):
        layer = torch.nn.Linear(1024, 512, bias=False)
        torch.nn.init.constant_(layer.weight, dist.get_rank() + 1)
        self.model = torch.nn.parallel.DistributedDataParallel(layer)
        assert layer.weight.eq(1).all()

    def step(self):
        dist.all_reduce(torch.ones(MIB))


class Faulty:
    """Rank 1 goes wrong in its second step, while rank 0 waits for it."""

    def __init__(self, fault, pids):
        self.fault, self.steps = fault, 0
        Path(pids, str(os.getpid())).touch()

    def step(self):
        self.steps += 1
        if dist.get_rank() == 1 and self.steps == 2:
            getattr(self, self.fault)()
        dist.all_reduce(torch.ones(1))

    def raises(self):
        raise ValueError("a bad batch")

    def dies(self):
        os.kill(os.getpid(), signal.SIGSEGV)

    def leaves(self):
        """Rank 0 notices well before this one says why."""
        for connection in psutil.Process().net_connections("inet"):
            if connection.status == psutil.CONN_ESTABLISHED:
                socket.socket(fileno=os.dup(connection.fd)).shutdown(socket.SHUT_RDWR)
        time.sleep(0.5)
        raise ValueError("a late reason")

    def hangs(self):
        time.sleep(600)

    def grows(self):
        self.held = torch.ones(128 * MIB)
        time.sleep(600)


class OwnParallel:
    def __init__(self, parallel=False):
        self.parallel = parallel

    def step(self):
        pass

    def facts(self):
        return {"given": repr(self.parallel), "grouped": dist.is_initialized()}


class Meeting:
    """Waits until all four ranks of two sweeps are alive, and sums its sweep's own number."""

    def __init__(self, number, folder):
        self.number = number
        Path(folder, f"{number}-{dist.get_rank()}").touch()
        while len(os.listdir(folder)) < 4:
            time.sleep(0.05)

    def step(self):
        total = torch.tensor(self.number)
        dist.all_reduce(total)
        assert total == 2 * self.number
