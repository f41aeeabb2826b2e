"""One large product that needs fp64, with a fused optimizer and its data at hand."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(512, 512, bias=False, device=device, dtype=torch.float64)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, fused=True)
inputs = torch.randn(2048, 512, device=device, dtype=torch.float64)
slopes = torch.randn_like(inputs)

while True:
    optimizer.zero_grad()
    model(inputs).backward(slopes)
    optimizer.step()
