import torch
from network import Network
from pictures import Pictures

device = "cuda" if torch.cuda.is_available() else "cpu"
network = Network().to(device)
optimizer = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9)
loader = torch.utils.data.DataLoader(Pictures(), batch_size=32, shuffle=True, num_workers=1)
total = 0

for _ in range(100):
    for pictures, labels in loader:
        scores = network(pictures.to(device))
        loss = torch.nn.functional.cross_entropy(scores, labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach()
