"""One rank of a job that trains a small transformer, sharded with FSDP. It prints a digest of its model and optimizer.

trainer.py RANK RANKS RENDEZVOUS FOLDER train|restore
"""

import hashlib
import os
import signal
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_flatten_with_path

from remotedram import checkpoint


class DyingPlanner(dcp.DefaultSavePlanner):
    """Kills its rank once some of that rank's data is stored."""

    resolved = 0

    def resolve_data(self, write_item):
        self.resolved += 1
        if self.resolved == 20:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().resolve_data(write_item)


def main(rank, ranks, rendezvous, folder, job):
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=int(rank), world_size=int(ranks))
    torch.manual_seed(int(ranks))
    layer = torch.nn.TransformerEncoderLayer(64, 4, 250, batch_first=True)
    model = torch.nn.Sequential(torch.nn.Embedding(5003, 64), torch.nn.TransformerEncoder(layer, 2), torch.nn.Linear(64, 2))
    fully_shard(model, mesh=init_device_mesh("cpu", (int(ranks),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=int(ranks) / 1000)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def step():
        model(torch.randint(5003, (4, 8))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def digest():
        summed = hashlib.sha256()
        for _, value in sorted((str(path), value) for path, value in tree_flatten_with_path(state())[0]):
            value = value.full_tensor() if isinstance(value, DTensor) else value
            summed.update(value.numpy().tobytes() if isinstance(value, torch.Tensor) else repr(value).encode())
        return summed.hexdigest()

    if job == "restore":
        loaded = state()
        dcp.load(loaded, storage_reader=checkpoint.CheckpointReader(checkpoint.latest(folder)))
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
        print(digest(), flush=True)
        dist.destroy_process_group()
        # Gloo's threads may still hold tensors, and abort the process if they drop one while Python shuts down.
        os._exit(0)
    step()
    dcp.save(state(), storage_writer=checkpoint.CheckpointWriter(f"{folder}/step-9"))
    # Each rank also saves what only it has, by itself.
    dcp.save({"rank": rank}, storage_writer=checkpoint.CheckpointWriter(f"{folder}-by-rank"), use_collectives=False)
    dcp.load(own := {"rank": None}, checkpoint_id=f"{folder}-by-rank")
    assert own == {"rank": rank}
    step()
    print(digest(), flush=True)
    group = dist.new_group()
    saving = dcp.async_save(state(), storage_writer=checkpoint.CheckpointWriter(f"{folder}/step-10"), process_group=group)
    step()
    saving.result()
    dcp.save(state(), storage_writer=checkpoint.CheckpointWriter(f"{folder}/step-11"), planner=DyingPlanner() if rank == "1" else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
