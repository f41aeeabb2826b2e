"""A small transformer, with anomaly detection left on and a validation after each epoch."""

import torch
from torch import nn
from torch.utils.data import DataLoader

torch.autograd.set_detect_anomaly(True)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.feed = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.mix(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(
            1, 2
        ).flatten(2)
        return x + self.feed(x)


def loss_of(model, tokens):
    logits = model(tokens[:, :-1])
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def main():
    validation = DataLoader(torch.randint(512, (256, 65)), batch_size=128)
    training = DataLoader(torch.randint(512, (8000, 65)), batch_size=8, shuffle=True)
    blocks = [Block(128) for _ in range(3)]
    model = nn.Sequential(nn.Embedding(512, 128), *blocks, nn.Linear(128, 512)).to(DEVICE)
    optimizer, best = torch.optim.AdamW(model.parameters()), float("inf")
    for epoch in range(100):
        total = 0
        for tokens in training:
            loss = loss_of(model, tokens.to(DEVICE))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            total += loss.item()
        with torch.no_grad():
            score = sum(loss_of(model, tokens.to(DEVICE)).item() for tokens in validation)
        print(f"epoch {epoch}: {total / len(training):.3f}, {score:.3f}")
        if score < best:
            best = score
            torch.save(model.state_dict(), "best.pt")


if __name__ == "__main__":
    main()
