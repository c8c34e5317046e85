"""One of two ranks that publish DTensors, and load them with other placements.

sharded_weights.py RANK RENDEZVOUS ADDRESS
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import remotedram


def main(rank, rendezvous, address):
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=int(rank), world_size=2)
    mesh, client, whole = init_device_mesh("cpu", (2,)), remotedram.Client(address), torch.arange(35.0).reshape(5, 7)

    def spread(tensor, **placements):
        return {name: distribute_tensor(tensor.clone(), mesh, [placement]) for name, placement in placements.items()}

    saved = spread(whole, rows=Shard(0), columns=Shard(1), copies=Replicate())
    version = remotedram.weights.publish(client, "model", saved, rank=int(rank), ranks=2, step=0)
    into = spread(torch.zeros(5, 7), rows=Shard(1), columns=Replicate(), copies=Shard(0))
    remotedram.weights.load(client, "model", into, version)
    assert all(torch.equal(tensor.full_tensor(), whole) for tensor in into.values())
    print("ok", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    # Gloo's threads may still hold tensors, and abort the process if they drop one while Python shuts down.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
