"""One training step of TinyVLA on a synthetic batch."""

import logging
from typing import Any

import torch
from torch import Tensor

from mlbench.core.errors import UserError
from mlbench.core.phases import phase
from mlbench.models.tinyvla.backbone import optional_kernels
from mlbench.models.tinyvla.config import Config
from mlbench.models.tinyvla.expert import flow_loss
from mlbench.models.tinyvla.model import EMBODIMENTS, TinyVLA
from mlbench.worker.optimizer import OptimizerFactory
from mlbench.worker.precision import Precision
from mlbench.workloads.batches import check_accumulate, map_tensors
from mlbench.workloads.parallel import seed_this_rank
from mlbench.workloads.training_step import TrainingStep, compiled, ranks_for

CAMERAS = 2
INSTRUCTION_TOKENS = 48
EARLIEST_TIME = 0.001
DRIFT_SAMPLES = 4

_WRONG_MODEL = "vla_train needs a TinyVLA. Use model=tinyvla or model=tinyvla_tiny."

# Every worker would say it again, and the facts record which kernels there are.
logging.getLogger("transformers.integrations.hub_kernels").addFilter(
    lambda record: "falling back to its reference" not in record.getMessage()
)


class VLATrain(TrainingStep):
    task_keys = ("batch_size", "instruction_tokens")
    model: TinyVLA

    def __init__(
        self,
        model: TinyVLA,
        device: torch.device,
        precision: Precision,
        optimizer: OptimizerFactory,
        compile: bool | str,
        batch_size: int,
        dedup: bool,
        freeze_lm: bool,
        freeze_vision: bool,
        accumulate: int,
        budget: int,  # the report turns it into hours, through rules.hours
        instruction_tokens: int = INSTRUCTION_TOKENS,
        parallel: str = "ddp",
    ) -> None:
        if not isinstance(model, TinyVLA):
            raise UserError(_WRONG_MODEL)
        model.freeze(language_model=freeze_lm, vision=freeze_vision)
        ranks = ranks_for(parallel, device)
        ranks.place(precision.cast(model).train(), device)
        seed_this_rank()
        self.dedup = dedup
        self.expert = compiled(model.expert, compile)
        batch = synthetic_batch(model, batch_size, instruction_tokens)
        self.batch = map_tensors(lambda t: t.to(device), batch)
        super().__init__(
            model,
            self.batch,
            self.loss,
            precision=precision,
            optimizer=optimizer,
            accumulate=accumulate,
            clip_norm=None,
            compile=compile,
            ranks=ranks,
        )
        self.counts = {"samples": batch_size}
        self.notes.insert(0, f"the budget is {budget:,} samples (workload.budget)")
        self.notes.append("drift is that of the conditioning tokens, before the expert")
        absent = [name.replace("_", "-") for name, there in optional_kernels().items() if not there]
        if absent and device.type == "cuda":
            self.notes.append(f"linear attention is slower without {' and '.join(absent)}")

    def step(self) -> None:
        with phase("forward"):
            # For the whole batch, of which micro-batches are views: `accumulate` changes no draw.
            self.batch["noise"].normal_()
            self.batch["t"].uniform_(EARLIEST_TIME, 1)
        super().step()

    def loss(self, batch: dict[str, Tensor]) -> Tensor:
        conditioning = self._conditioning(batch)
        return flow_loss(self.expert, conditioning, batch["actions"], batch["noise"], batch["t"])

    def output(self) -> Tensor:
        """The first samples' conditioning. The expert's output is zero until it has trained."""
        first = map_tensors(lambda t: t[:DRIFT_SAMPLES], self.batch)
        with torch.no_grad(), self.precision.autocast():
            return self.ranks.evaluate(lambda: self._conditioning(first).float().cpu())

    def facts(self) -> dict[str, Any]:
        return super().facts() | optional_kernels()

    @staticmethod
    def preflight(model: dict[str, Any], batch_size: int, accumulate: int) -> None:
        check_accumulate(accumulate, batch_size)
        target = str(model.get("_target_"))
        if target == "mlbench.models.tinyvla.build":
            Config.from_values(model).backbone()
        elif target.startswith("mlbench."):  # a user's own builder is checked once it has run
            raise UserError(_WRONG_MODEL)

    def _conditioning(self, batch: dict[str, Tensor]) -> Tensor:
        with phase("vision"):
            sight = self.model.see(batch["images"], self.dedup)
        return self.model.condition(
            sight, batch["instruction"], batch["state"], batch["embodiment"]
        )


def synthetic_batch(
    model: TinyVLA, samples: int, instruction_tokens: int = INSTRUCTION_TOKENS
) -> dict[str, Tensor]:
    """Drawn on the CPU, so that every device gets the same one. Each step refills noise and t."""
    config = model.config
    vocabulary = model.language_model.config.vocab_size
    return {
        "images": torch.rand(samples, CAMERAS, 3, config.image_size, config.image_size),
        "instruction": torch.randint(vocabulary, (samples, instruction_tokens)),
        "state": torch.randn(samples, config.state_width),
        "embodiment": torch.randint(EMBODIMENTS, (samples,)),
        "actions": torch.randn(samples, config.chunk, config.action_width),
        "noise": torch.zeros(samples, config.chunk, config.action_width),
        "t": torch.zeros(samples),
    }
