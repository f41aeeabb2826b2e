"""CUDA's faults against a fake card. The tests on a real one are in test_devices.py."""

import platform
import sys
from types import SimpleNamespace

import fake_cuda
import pytest
import torch
from conftest import FAKE, ONCE, custom
from fake_cuda import GIB, MIB, OLD_DRIVER, FakeCuda
from stepping import Timer
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor.exc import InductorError
from training_support import optimizer, precision, stepped

import mlbench
from mlbench.core import protocol
from mlbench.core.errors import Skip, UserError
from mlbench.core.protocol import Card, Machine
from mlbench.plan.grid import Grid
from mlbench.plan.points import Planner
from mlbench.plan.request import Request
from mlbench.results.advice import slow_half
from mlbench.run import machines
from mlbench.run.preflight import Preflight
from mlbench.worker import cuda, instance
from mlbench.worker.commands import Responder
from mlbench.worker.devices import describe_machine, open_device
from mlbench.worker.flops import count_flops
from mlbench.worker.link import failure_from
from mlbench.workloads.training_step import TrainingStep, skip_if_overflow_is_ignored


class Adam:
    def __init__(self):
        self.weight = torch.ones(2, requires_grad=True)
        self.optimizer = torch.optim.AdamW([self.weight])

    def step(self):
        self.weight.sum().backward()
        self.optimizer.step()


class AdamOnDevice(Adam):
    def __init__(self, device):
        super().__init__()


class Launch:
    card = None

    def step(self):
        self.card.launch(5)


@pytest.fixture
def card(monkeypatch):
    return FakeCuda(monkeypatch)


@pytest.fixture
def worker(monkeypatch, tmp_path):
    """A worker's commands, answered in this process."""
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    tf32 = torch.backends.cudnn.allow_tf32

    def configured(name, device):
        words = ["workload=custom", f"workload._target_=test_cuda.{name}", f"device={device}"]
        responder = Responder(lambda: None)
        responder.answer(protocol.Configure(Grid(Request(words)).configs[0], None, str(tmp_path)))
        return responder

    yield configured
    torch.backends.cudnn.allow_tf32 = tf32


def with_cards(monkeypatch, machine):
    monkeypatch.setattr(machines, "describe_machine", lambda *_: machine)


def one_card(*lacks):
    cards = {"cuda": [Card("Tesla T4", "abc", 16 * GIB, list(lacks))]}
    return Machine({"torch": "2.13.0"}, {"cuda": 1, "mps": 0, "cpu": 1}, cards, {})


def test_the_class_is_not_blamed_when_adam_starts_cuda(card, worker):
    worker("Adam", "cpu").answer(protocol.RunProbe(0))
    assert torch.cuda.is_initialized()


def test_the_class_is_not_blamed_when_the_compiler_starts_cuda(card):
    torch.cuda.get_rng_state()
    card.allocate(512)  # a fake tensor's init_gpu_context
    assert torch.cuda.is_initialized()
    instance._refuse_other_devices(open_device("cpu", 0))


def test_a_class_that_is_given_the_cpu_leaves_the_card_alone(card, worker):
    worker("AdamOnDevice", "cpu").answer(protocol.RunProbe(0))
    assert not torch.cuda.is_initialized()
    with pytest.raises(RuntimeError) as refusal:
        card.allocate(MIB)
    assert "on the `device` that the class is given" in failure_from(refusal.value).reason


def test_a_class_that_picked_cuda_is_refused_though_it_kept_no_tensor(card):
    card.allocate(MIB)
    card.allocate(-MIB)
    with pytest.raises(UserError, match="used CUDA while the CPU was measured"):
        instance._refuse_other_devices(open_device("cpu", 0))


def test_a_class_that_picked_mps_is_refused(monkeypatch):
    tensors = [torch.ones(1), SimpleNamespace(device=torch.device("mps"))]
    monkeypatch.setattr(instance, "live_tensors", lambda: tensors)
    with pytest.raises(UserError, match="used MPS while the CPU was measured"):
        instance._refuse_other_devices(open_device("cpu", 0))


def test_adam_on_the_cpu_survives_an_old_driver(monkeypatch):
    FakeCuda(monkeypatch, old_driver=True)
    with pytest.raises(RuntimeError, match="too old"):
        Adam().step()
    cuda.ask_the_driver()
    assert stepped(Adam(), 1).weight.max() < 1


def test_a_worker_asks_the_driver(run):
    [result] = run(*custom("AsksTheDriver"), *ONCE)
    assert result.values["asks_nvml"] is False


def test_an_old_driver_is_named_and_stops_only_cuda(monkeypatch, simulate):
    FakeCuda(monkeypatch, old_driver=True)
    machine = describe_machine()
    machine.device_counts["mps"] = 0
    assert (machine.device_counts["cuda"], machine.cards) == (0, {"cuda": []})
    with_cards(monkeypatch, machine)
    with pytest.raises(UserError, match=r"too old \(found version 12080\).*cu126"):
        simulate("device=cuda")
    asked, auto = simulate("device=cpu", output="cpu"), simulate(output="auto")
    assert asked.answered and "driver" not in asked.said
    assert auto.answered and OLD_DRIVER[:40] in auto.said and "uses the CPU" in auto.said


@pytest.mark.parametrize(
    ("major", "lacks"), [(6, ["bf16", "tf32", "kernels"]), (7, ["bf16", "tf32"]), (8, []), (12, [])]
)
def test_a_card_says_what_it_lacks(monkeypatch, major, lacks):
    FakeCuda(monkeypatch, major=major)
    machine = describe_machine()
    assert machine.cards == {"cuda": [Card("A card", "abc", 8 * GIB, lacks)]}
    assert (machine.device_counts["cuda"], machine.start_errors) == (1, {})


def test_an_old_card_defaults_to_fp16_and_skips_tf32(fake):
    def plan(machine, *words):
        grid = Grid(Request([*FAKE, "rules.gpu=['precision=bf16']", *words]))
        with Preflight(fake, {}, machine) as preflight:
            preflight._describe = lambda _: protocol.ClassInfo(["device", "precision"], [], True)
            return Planner(grid, preflight, "cuda").plan()[0]

    old, new = one_card("bf16", "tf32"), one_card()
    assert [plan(machine).choices["precision"] for machine in (old, new)] == ["fp16", "bf16"]
    assert "no TF32" in plan(old, "precision=tf32").failure.reason
    assert plan(new, "precision=tf32").failure is None
    asked = plan(old, "precision=bf16").config
    environment = SimpleNamespace(gpu="Tesla T4", gpu_lacks=["bf16", "tf32"], cpu_has={})
    assert "Tesla T4 has no bf16 hardware" in slow_half(asked, environment, [])
    assert slow_half(plan(old).config, environment, []) is None


def test_queued_work_is_timed_with_events_that_are_reused(card):
    def step():
        for name, seconds in (("forward", 1), ("backward", 2)):
            with mlbench.phase(name):
                card.launch(seconds)

    timer, made = Timer(step, open_device("cuda", 0), clock=lambda: card.now), []
    for _ in range(2):
        timed = timer.time(3, lead_in=2)
        assert (timed.step_ms, timed.phases_ms) == (3000, {"forward": 1000, "backward": 2000})
        assert timed.steps_ms == [3000] * 3
        made.append(card.events_made)
    assert made[0] == made[1]


def test_no_work_is_in_flight_after_counting_flops(card, worker, monkeypatch):
    monkeypatch.setattr(Launch, "card", card)
    responder = worker("Launch", "cuda")
    responder.answer(protocol.Build())
    responder.answer(protocol.CountFlops(2))
    assert (card.now, card.queued) == (10, 0)


@pytest.mark.parametrize("allocator", ["native", "cudaMallocAsync"])
def test_the_peak_is_of_tensors_and_not_of_the_pool(monkeypatch, allocator):
    card = FakeCuda(monkeypatch, allocator=allocator)
    device = open_device("cuda", 0)
    for size in (900, -800):  # an earlier, higher peak
        card.allocate(size)
    with device.watch_memory() as usage:
        card.allocate(64)
        card.allocate(-64)
    assert (usage.peak, usage.live, device.memory().reserved) == (164, 100, GIB)
    assert "graph" not in device.memory_method
    device.limit(2 * GIB)
    assert card.fraction == 0.25


def test_a_replayed_graph_needs_as_much_as_its_recording(card):
    device = open_device("cuda", 0)
    card.allocate(100 * MIB)
    with device.watch_memory() as recording:
        card.record_graph(activations=400 * MIB, output=2 * MIB)
    with device.watch_memory() as replay:
        card.launch(1)
    assert recording.peak == replay.peak == 502 * MIB
    assert recording.live == replay.live and "CUDA graphs" in device.memory_method


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_gradients_accumulate_under_cuda_graphs(mode):
    def trained(graphed, compile):
        model = torch.nn.ParameterList([torch.ones(3, 2), torch.ones(1)])  # the second is unused
        product = fake_cuda.graphed_product(model[0]) if graphed else lambda x: x @ model[0]
        workload = TrainingStep(
            model,
            torch.arange(12.0).view(4, 3),
            lambda x: product(x).square().mean(),
            precision=precision("fp32", torch.device("cpu")),
            optimizer=optimizer(),
            accumulate=2,
            compile=compile,
        )
        return torch.nn.utils.parameters_to_vector(stepped(workload, 3).model)

    assert trained(graphed=True, compile=False).isnan().any()
    assert torch.equal(trained(graphed=True, compile=mode), trained(graphed=False, compile=False))


def raised_from(cause):
    error = ValueError("loading failed")
    error.__cause__ = cause
    return error


FULL = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize(
    ("error", "status", "on_host"),
    [
        (InductorError(FULL, None), "oom", False),
        (InductorError(MemoryError(), None), "oom", True),
        (BackendCompilerFailed(len, FULL, None), "oom", False),
        (raised_from(FULL), "oom", False),
        (RuntimeError("Triton Error [CUDA]: out of memory"), "oom", False),
        (RuntimeError("CUDA driver error: out of memory"), "oom", False),
        (RuntimeError("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), "oom", False),
        (RuntimeError("CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED"), "oom", True),
        (RuntimeError("Invalid buffer size: 36.00 GiB"), "oom", False),
        (InductorError(RuntimeError("out of resource: shared memory"), None), "error", False),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "error", False),
    ],
)
def test_each_way_to_run_out_of_memory(error, status, on_host):
    failure = failure_from(error)
    assert (failure.status, failure.on_host) == (status, on_host)


def test_on_a_mac_an_unasked_kill_is_out_of_memory(run, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    [result] = run(*custom("Faulty"), "+sweep.fault=kill", *ONCE)
    assert result.values["status"] == "oom"


def test_a_card_too_full_for_a_context_is_not_a_full_host(monkeypatch, simulate, fake):
    def before(worker, command):
        if isinstance(command, protocol.Configure):
            raise failure_from(RuntimeError("CUDA error: out of memory"))

    with_cards(monkeypatch, one_card())
    fake.before = before
    record = simulate("device=cuda").results[0].record
    assert record.status == "oom" and "on cuda before anything was built" in record.reason
    assert record.oom.retry and record.oom.free_bytes is None


@pytest.mark.parametrize(("package", "flops"), [("fla", None), ("torch", 16)])
def test_a_triton_kernel_is_not_left_out_in_silence(monkeypatch, package, flops):
    monkeypatch.setitem(sys.modules, "triton.runtime.jit", fake_cuda)
    launch, kernel = fake_cuda.JITFunction.run, fake_cuda.JITFunction(lambda x: None)
    kernel.fn.__module__ = f"{package}.ops"
    counted = count_flops(lambda: kernel[(1,)](torch.ones(2, 2) @ torch.ones(2, 2)))
    assert counted.flops == flops and fake_cuda.JITFunction.run is launch
    assert flops or "the Triton kernels of fla" in counted.flops_reason


def test_a_fused_optimizer_that_ignores_overflow_is_skipped(monkeypatch):
    def check(version, device, fused):
        monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
        rule = SimpleNamespace(param_groups=[{"fused": fused}])
        skip_if_overflow_is_ignored(rule, torch.device(device))

    with pytest.raises(Skip, match=r"optimizer\.fused=false"):
        check("2.12.1", "mps", True)
    check("2.13.0", "mps", True)
    check("2.12.1", "mps", None)
    check("2.12.1", "cuda", True)


def test_a_card_that_torch_has_no_kernels_for_is_refused_at_once(simulate, fake):
    fake.cards = [Card("Tesla V100", "abc", 8 * GIB, ["kernels"])]
    with pytest.raises(UserError, match=r"no kernels for the Tesla V100.*cu126"):
        simulate()
