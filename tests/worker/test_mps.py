"""Apple's GPU: its limits, phases, FLOPs and profile, with no such device."""

import msgspec
import pytest
import torch
from fake_mps import GIB, MIB, FakeMps
from fake_workers import FakeWorker
from report_support import point, saved_results
from stepping import Timer
from torch.nn.attention import SDPBackend, sdpa_kernel

import mlbench
from mlbench.core import protocol
from mlbench.launch import host
from mlbench.report import page, terminal
from mlbench.results.advice import advise
from mlbench.results.metrics import metrics
from mlbench.worker import commands
from mlbench.worker.flops import count_flops
from mlbench.worker.mps import Mps
from mlbench.worker.setup import Setup

aten = torch.ops.aten


@pytest.fixture
def metal(monkeypatch):
    """That of a laptop with 18 GiB."""
    return FakeMps(monkeypatch, recommended=12 * GIB)


@pytest.fixture
def on_a_mac(simulate, monkeypatch):
    """Simulates a sweep on MPS. The `reply` hook may change what a worker answers."""
    ask = FakeWorker.ask

    def run(*overrides, reply=lambda worker, command, answer: answer):
        def ask_a_mac(worker, command, *arguments):
            answer = ask(worker, command, *arguments)
            if isinstance(command, protocol.DescribeMachine):
                answer.device_counts["mps"] = 1
            return reply(worker, command, answer)

        monkeypatch.setattr(FakeWorker, "ask", ask_a_mac)
        return simulate("device=mps", "measure.seconds=2", *overrides).results

    return run


def fill(metal):
    """Allocate until torch refuses, and return the GiB that it allowed."""
    with pytest.raises(RuntimeError, match="MPS backend out of memory"):
        for _ in range(100):
            metal.allocate(GIB // 2)
    return metal.live / GIB


def test_left_to_itself_torch_allocates_past_the_ram(metal):
    assert fill(metal) == 20


@pytest.mark.parametrize(("free", "allowed", "reported"), [(16, 12, 12), (4, 4, 4)])
def test_a_worker_stays_within_metals_size_and_the_hosts(
    metal, monkeypatch, free, allowed, reported
):
    monkeypatch.setattr(commands, "configure", lambda *_: Setup({}, None, Mps(), None, None))
    command = protocol.Configure({}, None, "", int(0.85 * free * GIB), free * GIB)
    memory = commands.Responder(lambda: None).answer(command)
    assert (memory.free, memory.total) == (reported * GIB, 12 * GIB)
    assert fill(metal) == allowed


@pytest.mark.parametrize(
    ("cap_mib", "tensors_mib"),
    [(64, [0.5, 4, 12, 40]), (1024, [12, 400, 400]), (1400, [400, 400, 400, 2, 190])],
)
def test_tensors_within_the_cap_are_not_refused_for_their_heaps(metal, cap_mib, tensors_mib):
    device = Mps()
    device.limit(cap_mib * MIB)
    device.share_host(10 * GIB, 12 * GIB)
    for size in tensors_mib:
        metal.allocate(int(size * MIB))
    assert fill(metal) < cap_mib / 1024 + 2


@pytest.mark.parametrize(("gib", "status"), [(6, "ok"), (7, "oom")])
def test_tensors_count_against_the_hosts_cap_though_the_process_looks_small(
    on_a_mac, fake, gib, status
):
    def reply(worker, command, answer):
        if isinstance(command, protocol.RunProbe):
            answer.startup_peak_bytes = gib * GIB
        return answer

    assert on_a_mac(reply=reply)[0].record.status == status
    sent = next(command for _, command in fake.log if isinstance(command, protocol.Configure))
    assert (sent.host_cap, sent.host_free) == (int(0.85 * 8 * GIB), 8 * GIB)


@pytest.mark.parametrize("mib_a_slice", [0, 100])
def test_only_swap_that_grows_in_the_rounds_is_warned_of(on_a_mac, fake, monkeypatch, mib_a_slice):
    def swap_bytes():
        slices = sum(isinstance(command, protocol.TimeSlice) for _, command in fake.log)
        return 3 * GIB + slices * mib_a_slice * MIB

    monkeypatch.setattr(host, "swap_bytes", swap_bytes)
    kinds = [advice.kind for advice in on_a_mac()[0].record.warnings]
    assert ("swap" in kinds) == bool(mib_a_slice)


def test_phases_are_shares_of_their_own_pass(metal, tmp_path):
    def step():
        with mlbench.phase("forward"):
            metal.launch(host_ms=3, gpu_ms=3)
        with mlbench.phase("optimizer"):
            metal.launch(host_ms=1, gpu_ms=1)

    timed = Timer(step, Mps(), clock=lambda: metal.now).time(100)
    assert timed.step_ms == pytest.approx(4, rel=0.01)  # the host and the GPU overlap
    assert timed.phases_ms == pytest.approx({"forward": 6, "optimizer": 2})
    record = saved_results(tmp_path, point({"ms": 4}))[0].record
    record.config["rules"]["shares"] = {"overhead_pct": ["optimizer"]}
    for one in record.timing.sets:
        one.rounds = [msgspec.convert(vars(timed) | {"at_s": 0, "load": 0}, type(one.rounds[0]))]
    assert metrics(record)["overhead_pct"] == pytest.approx(25)
    assert "phases" not in [advice.kind for advice in advise(record)]


def test_the_phase_pass_is_saved(on_a_mac):
    def reply(worker, command, answer):
        if isinstance(command, protocol.TimeSlice):
            answer.phase_pass_ms = 77
        return answer

    assert on_a_mac(reply=reply)[0].record.timing.sets[0].rounds[0].phase_pass_ms == 77


def test_the_profile_says_that_its_times_are_the_hosts(on_a_mac, simulate):
    on_cpu = simulate("device=cpu", "measure.profile=true", "measure.seconds=2", output="cpu")
    assert on_cpu.results[0].record.profile.note is None
    results = on_a_mac("measure.profile=true")
    assert "the host's times" in " ".join(terminal._profiles(results))
    assert "the host's times" in page._profiles(results)[0]["note"]


@pytest.mark.parametrize("wants_input", [True, False])
def test_the_gradient_of_linear_costs_what_it_does_on_a_cpu(wants_input):
    x = torch.randn(2, 5, 16, requires_grad=wants_input)
    layer, gradient = torch.nn.Linear(16, 8), torch.ones(2, 5, 8)
    output = layer(x)
    on_cpu = count_flops(lambda: output.backward(gradient))
    tensors = [tensor.detach().to("meta") for tensor in (x, gradient, layer.weight)]
    on_mps = count_flops(lambda: aten.linear_backward(*tensors, [wants_input, True, True]))
    assert on_mps.flops == on_cpu.flops == (1 + wants_input) * 2 * 10 * 16 * 8


def test_fused_attention_is_two_products():
    query, key = torch.empty(2, 4, 5, 64, device="meta"), torch.empty(2, 4, 7, 64, device="meta")
    counted = count_flops(lambda: aten._scaled_dot_product_attention_math_for_mps(query, key, key))
    assert counted.flops == 2 * 2 * (2 * 4 * 5 * 7 * 64)


@pytest.mark.parametrize(
    ("backend", "kernel"),
    [
        (SDPBackend.MATH, "unfused attention"),
        (SDPBackend.FLASH_ATTENTION, "flash_attention_for_cpu"),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_attention_kernel_is_the_one_that_ran(backend, kernel, mode):
    x = torch.randn(1, 2, 8, 8, requires_grad=True)

    def step():
        output = torch.nn.functional.scaled_dot_product_attention(x, x, x)
        if output.requires_grad:
            output.sum().backward()

    with sdpa_kernel(backend), mode():
        assert count_flops(step).attention == [kernel]


def test_another_attention_kernel_than_the_baselines_is_noted(on_a_mac):
    def reply(worker, command, answer):
        if isinstance(command, protocol.CountFlops):
            answer.attention = [
                "flash_attention" if worker.sweep["n"] == 3 else "unfused attention"
            ]
        return answer

    results = on_a_mac("+sweep.n=1,2,3", reply=reply)
    notes = [[note for note in one.record.notes if "kernel" in note] for one in results]
    assert notes[:2] == [[], []]
    assert "flash_attention here and unfused attention for the baseline" in notes[2][0]
