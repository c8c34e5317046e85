"""Four processes each load a part of one array, compute its mean together, and write the result.

python examples/mean.py [ADDRESS]
"""

import multiprocessing
import sys

import numpy as np
import zarr

import remotedram
from remotedram.collective import Group
from remotedram.zarr import ZarrStore

RANKS = 4


def work(address: str, rank: int) -> None:
    with remotedram.Client(address) as client, Group(client, "example/job", RANKS, rank, timeout=60) as group:
        array = zarr.open_array(ZarrStore(address, "example/heights"), mode="r")
        rows = np.asarray(array[group.share(array.shape[0])])
        total, count = group.all_reduce(np.array([rows.sum(dtype="float64"), rows.size]))
        if rank == 0:
            client.put("example/mean", str(total / count).encode())


def main(address: str) -> None:
    heights = np.arange(1001 * 500, dtype="float32").reshape(1001, 500)
    zarr.create_array(ZarrStore(address, "example/heights"), data=heights, chunks=(100, 500), overwrite=True)
    with remotedram.Client(address) as client, multiprocessing.get_context("spawn").Pool(RANKS) as pool:
        pool.starmap(work, [(address, rank) for rank in range(RANKS)], chunksize=1)
        print("mean", client.get("example/mean").decode())


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(sys.argv[1])
    else:
        with remotedram.LocalNode("64MiB") as node:
            main(node.address)
