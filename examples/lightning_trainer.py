"""Lightning, with DataLoader workers.

pyflyte run examples/lightning_trainer.py train
"""

import os

import lightning
import torch
from flytekit import current_context, task
from spirals import accuracy, gpu_for_each_rank, make_network, make_points
from torch.utils.data import DataLoader

from flytekitplugins.multigpu import ElasticTorch


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = make_network()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        points, arms = batch
        loss = torch.nn.functional.cross_entropy(self.network(points), arms)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


@task(task_config=ElasticTorch(nnodes=2, nproc_per_node=2))
def train(epochs: int = 6) -> float:
    lightning.seed_everything(0)
    classifier = Classifier()
    trainer = lightning.Trainer(
        accelerator="gpu" if gpu_for_each_rank() else "cpu",
        strategy="ddp",
        # Lightning must be told the shape of the job that it finds itself in.
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        max_epochs=epochs,
        default_root_dir=current_context().working_directory,
        enable_checkpointing=False,
        logger=False,
    )
    loader = DataLoader(make_points(4096, seed=0), batch_size=64, shuffle=True, num_workers=2, persistent_workers=True)
    trainer.fit(classifier, loader)
    return accuracy(classifier.network, make_points(1000, seed=1))
