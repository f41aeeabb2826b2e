"""A training script that is itself a Hydra application, set up by with_hydra.yaml.

python -m mlbench batch=16,64 -- examples/scripts/with_hydra.py batch_size={batch}
"""

import hydra
import torch
from omegaconf import DictConfig
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@hydra.main(config_path=".", config_name="with_hydra", version_base="1.3")
def main(config: DictConfig) -> None:
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"
    width = config.width
    data = TensorDataset(torch.randn(4096, width), torch.randint(10, (4096,)))
    loader = DataLoader(data, config.batch_size, shuffle=True)
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)).to(device)
    optimizer = hydra.utils.instantiate(config.optimizer)(model.parameters())

    for _ in range(config.epochs):
        for inputs, labels in loader:
            loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


if __name__ == "__main__":
    main()
