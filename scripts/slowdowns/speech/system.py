import lightning
import torch
from torch import nn


class Tagger(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(4000, 128)
        self.project = nn.Linear(128, 384)
        self.merge = nn.Linear(128, 512)
        self.head = nn.Linear(512, 256)
        self.outputs = []

    def attend(self, x):
        query, key, value = self.project(x).unsqueeze(1).chunk(3, -1)
        return nn.functional.scaled_dot_product_attention(query, key, value).squeeze(1)

    def training_step(self, batch):
        sounds, tags = batch
        x = self.embed(sounds)
        x = x + self.attend(x)
        hidden = self.merge(x).relu()
        scores = self.head(hidden)
        loss = nn.functional.cross_entropy(scores.flatten(0, 1), tags.flatten())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
