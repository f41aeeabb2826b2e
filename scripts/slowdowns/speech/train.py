import lightning
import torch
from system import Tagger

data = torch.utils.data.TensorDataset(
    torch.randint(4000, (8192, 256)), torch.randint(256, (8192, 256))
)
trainer = lightning.Trainer(
    max_epochs=100,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Tagger(), torch.utils.data.DataLoader(data, batch_size=16))
