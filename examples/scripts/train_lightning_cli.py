"""A Lightning CLI program.

torchrun --nproc-per-node 2 train_lightning_cli.py fit --trainer.devices 2 --trainer.max_epochs 3
"""

import lightning
import torch
from lightning.pytorch.cli import LightningCLI
from rings import make_network, make_points
from torch.utils.data import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self, width: int = 64, lr: float = 0.02) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = make_network(width)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        points, rings = batch
        loss = torch.nn.functional.cross_entropy(self.network(points), rings)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


class Rings(lightning.LightningDataModule):
    def __init__(self, count: int = 2048, batch_size: int = 32) -> None:
        super().__init__()
        self.count, self.batch_size = count, batch_size

    def train_dataloader(self) -> DataLoader:
        return DataLoader(make_points(self.count), batch_size=self.batch_size, shuffle=True)


if __name__ == "__main__":
    defaults = {"accelerator": "cpu", "strategy": "ddp", "devices": 1, "log_every_n_steps": 10}
    LightningCLI(Classifier, Rings, seed_everything_default=0, trainer_defaults=defaults)
