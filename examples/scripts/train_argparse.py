"""DistributedDataParallel with argparse, and a DataLoader whose workers are spawned.

torchrun --nproc-per-node 2 train_argparse.py --out out
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from rings import make_network, make_points
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class NoisyPoints(Dataset):
    def __init__(self, count: int) -> None:
        self.points = make_points(count)

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        point, ring = self.points[index]
        return point + 0.05 * torch.randn(2), ring


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=0.02)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    network = DistributedDataParallel(make_network(64))
    optimizer = torch.optim.Adam(network.parameters(), lr=args.lr)
    data = NoisyPoints(2048)
    sampler = DistributedSampler(data)
    workers = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    loader = DataLoader(data, batch_size=32, sampler=sampler, **workers)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for points, rings in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(network(points), rings)
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")
    if dist.get_rank() == 0:
        args.out.mkdir(parents=True, exist_ok=True)
        torch.save(network.module.state_dict(), args.out / "weights.pt")
    dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main())
