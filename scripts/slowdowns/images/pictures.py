import numpy as np
import torch


class Pictures(torch.utils.data.Dataset):
    def __init__(self):
        self.pixels = np.random.randint(256, size=(20_000, 3, 32, 32), dtype=np.uint8)
        self.labels = np.random.randint(10, size=20_000)
        self.broken = list(range(30_000, 90_000))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        picture = self.pixels[index].astype(np.float32) / 255
        if index % 2:
            picture = picture[:, :, ::-1].copy()
        return torch.from_numpy(picture), int(self.labels[index])
