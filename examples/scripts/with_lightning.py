"""Lightning's Trainer.fit, with its usual logger, progress bar and checkpoints.

python -m mlbench batch=16,64 -- examples/scripts/with_lightning.py --batch-size {batch}
"""

import argparse

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        inputs, labels = batch
        loss = nn.functional.cross_entropy(self.layers(inputs), labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=10_000)
    args = parser.parse_args()

    data = TensorDataset(torch.randn(4096, args.width), torch.randint(10, (4096,)))
    trainer = lightning.Trainer(
        max_epochs=args.epochs, accumulate_grad_batches=args.accumulate, devices=1
    )
    trainer.fit(Classifier(args.width), DataLoader(data, args.batch_size, shuffle=True))


if __name__ == "__main__":
    main()
