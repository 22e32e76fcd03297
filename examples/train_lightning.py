"""A Lightning autoencoder that restarts inside its process, and loses no work.

    regroup run --nproc-per-node 2 --max-restarts 9 --inject kill:after=1 \
        examples/train_lightning.py

Its last line is a sum of the weights, which is the same however many faults it met.
"""

import os

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

import regroup
from regroup.integrations.lightning import RegroupCallback


class Autoencoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 16), nn.Dropout(0.1), nn.Linear(16, 32))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.net(batch), batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


@regroup.restartable
def main() -> None:
    lightning.seed_everything(0)
    model, loader = Autoencoder(), DataLoader(torch.randn(4096, 32), 16, shuffle=True)
    trainer = lightning.Trainer(
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        max_epochs=10,
        logger=False,
        enable_checkpointing=False,
        callbacks=[RegroupCallback()],
    )
    trainer.fit(model, loader)
    trainer.print("weights", sum(weight.sum().item() for weight in model.parameters()))


if __name__ == "__main__":
    main()
