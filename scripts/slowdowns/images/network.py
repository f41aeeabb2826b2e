from torch import nn


class Stage(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.widen = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1)
        self.mix = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x):
        x = self.widen(x)
        mixed = self.mix(x.relu())
        mixed = self.norm(mixed)
        return x + mixed


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.Sequential(Stage(3, 48), Stage(48, 96), Stage(96, 192))
        self.head = nn.Linear(192, 10)

    def forward(self, pictures):
        features = self.stages(pictures)
        pooled = features.mean((2, 3))
        return self.head(pooled)
