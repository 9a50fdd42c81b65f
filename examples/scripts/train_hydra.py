"""DistributedDataParallel with Hydra, which reads conf/config.yaml and changes into the output directory.

torchrun --nproc-per-node 2 train_hydra.py optimizer.lr=0.02
"""

import logging

import hydra
import torch
import torch.distributed as dist
from omegaconf import DictConfig
from rings import make_points
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

log = logging.getLogger(__name__)


@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(config: DictConfig) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(config.seed)
    network = DistributedDataParallel(hydra.utils.instantiate(config.model))
    optimizer = hydra.utils.instantiate(config.optimizer, network.parameters())
    data = make_points(2048)
    sampler = DistributedSampler(data)
    for epoch in range(config.epochs):
        sampler.set_epoch(epoch)
        for points, rings in DataLoader(data, batch_size=32, sampler=sampler):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(network(points), rings)
            loss.backward()
            optimizer.step()
        log.info("epoch %d: loss %.3f", epoch, loss.item())
    if dist.get_rank() == 0:
        torch.save(network.module.state_dict(), "weights.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
