"""A Lightning module with a validation, whose trainer detects anomalies."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Tagger(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = [nn.Sequential(nn.Linear(256, 256), nn.ReLU()) for _ in range(8)]
        self.network = nn.Sequential(nn.Embedding(1000, 256), *layers, nn.Linear(256, 50))

    def training_step(self, batch):
        words, tags = batch
        loss = nn.functional.cross_entropy(self.network(words).flatten(0, 1), tags.flatten())
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        words, tags = batch
        self.log("accuracy", (self.network(words).argmax(-1) == tags).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def sentences(count):
    return TensorDataset(torch.randint(1000, (count, 32)), torch.randint(50, (count, 32)))


trainer = lightning.Trainer(max_epochs=100, devices=1, detect_anomaly=True)
training = DataLoader(sentences(16_000), 16, shuffle=True)
trainer.fit(Tagger(), training, DataLoader(sentences(256), 64))
