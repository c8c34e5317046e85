import math
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

import remotedram
from remotedram import checkpoint
from remotedram.checkpoint import CheckpointReader, CheckpointWriter, _pieces, _place, _reader

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def folder(address):
    return f"rdram://{address}/run"


def save(url, value, planner=None, **options):
    dcp.save({"w": torch.full((1000,), value), "step": value}, storage_writer=CheckpointWriter(url, **options), planner=planner)


def load(url):
    dcp.load(state := {"w": torch.zeros(1000, dtype=torch.int64), "step": None}, storage_reader=CheckpointReader(url))
    assert state["w"].tolist() == [state["step"]] * 1000
    return state["step"]


def keys(address):
    return [entry.key for entry in remotedram.Client(address).list()]


def test_a_sharded_job_survives_a_killed_rank_and_a_killed_node(processes, cluster, tmp_path):
    folder = f"rdram://{cluster.address}/run"

    def run(job, ranks):
        command = [sys.executable, Path(__file__).with_name("trainer.py")]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        job = [processes(*command, rank, ranks, tmp_path / job, folder, job, env=environment) for rank in range(ranks)]
        return [("".join(re.findall("[0-9a-f]{64}", rank.communicate(timeout=600)[0])), rank.returncode) for rank in job]

    (digest, survivor), (_, victim) = run("train", 2)
    assert len(digest) == 64 and survivor != 0 and victim == -signal.SIGKILL
    assert checkpoint.list_checkpoints(folder) == [f"{folder}/step-9", f"{folder}/step-10"]
    assert sum("step-11/" in key for key in keys(cluster.address)) > 10
    assert checkpoint.clear_unfinished(folder) == [f"{folder}/step-11"]
    assert checkpoint.keep_last(folder, 1) == [f"{folder}/step-9"]
    assert all(key.startswith("run/step-10/") for key in keys(cluster.address))
    cluster.nodes[0].kill()
    assert run("restore", 3) == [(digest, 0)] * 3


def test_a_save_outlasts_a_node(cluster, monkeypatch):
    class Killing(dcp.DefaultSavePlanner):
        def resolve_data(self, write_item):
            if write_item.index.fqn == "50":
                cluster.nodes[1].send_signal(signal.SIGSTOP)  # so that writes are sent, and never answered
            return super().resolve_data(write_item)

    monkeypatch.setattr(_pieces, "BATCH_VALUES", 10)
    url, state = f"rdram://{cluster.address}/a", {str(i): torch.rand(100) for i in range(100)}
    dcp.save(state, storage_writer=CheckpointWriter(url), planner=Killing())
    dcp.load(loaded := {name: torch.zeros(100) for name in state}, storage_reader=CheckpointReader(url))
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)


def test_all_kinds_of_state(folder, transport):
    def state(make):
        tensors = {str(dtype): make(7, 3).to(dtype) for dtype in (torch.bfloat16, torch.bool, torch.complex64, torch.int8)}
        return tensors | {"large": make(5 << 20), "scalar": make(()), "empty": make(0, 3), "turned": make(5, 4).T}

    saved, loaded = state(torch.randn) | {"cast": torch.arange(3), "text": "é"}, state(torch.zeros) | {"cast": torch.zeros(3), "text": ""}
    dcp.async_save(saved, storage_writer=CheckpointWriter(folder, transport=transport, devices="none")).result()
    dcp.load(loaded, storage_reader=CheckpointReader(folder, transport=transport, devices="none"))
    assert loaded.pop("text") == saved.pop("text")
    torch.testing.assert_close(loaded, saved | {"cast": torch.arange(3.0)}, rtol=0, atol=0)


class BoxPlanner(dcp.DefaultLoadPlanner):
    """Loads one box of a tensor, as a rank would whose shard that is."""

    def __init__(self, offsets, target):
        super().__init__()
        self.box, self.target = ChunkStorageMetadata(torch.Size(offsets), target.shape), target

    def create_local_plan(self):
        return dcp.LoadPlan(create_read_items_for_chunk_list("w", self.metadata.state_dict_metadata["w"], [self.box]))

    def lookup_tensor(self, index):
        return self.target


def test_any_box_loads(folder, seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(_pieces, "PIECE_BYTES", 100)
    for _ in range(100):
        monkeypatch.setattr(_reader, "_SHORTEST_RUN", chance.choice([1, 50, 1 << 16]))
        shape = [chance.randint(1, 6) for _ in range(chance.randint(1, 4))]
        whole = torch.arange(math.prod(shape)).reshape(shape)
        box = [slice(*(sorted(chance.sample(range(size + 1), 2)) if chance.random() < 0.6 else (0, size))) for size in shape]
        dcp.save({"w": whole}, storage_writer=CheckpointWriter(folder))
        target = torch.full(whole[*box].shape, -1)
        dcp.load({"w": whole}, storage_reader=CheckpointReader(folder), planner=BoxPlanner([side.start for side in box], target))
        assert torch.equal(target, whole[*box]), (shape, box)


class Interrupted(dcp.DefaultSavePlanner):
    def __init__(self, interruption):
        super().__init__()
        self.interruption = interruption

    def resolve_data(self, write_item):
        if write_item.index.fqn == "step":
            self.interruption()
        return super().resolve_data(write_item)


def test_a_save_that_is_cleared_or_overtaken_fails_and_harms_nothing(address, folder):
    url = f"{folder}/a"
    save(url, 1)
    count = len(keys(address))
    with pytest.raises(CheckpointException, match="was cleared"):
        save(url, 2, Interrupted(lambda: checkpoint.clear_unfinished(folder)))
    assert load(url) == 1
    with pytest.raises(CheckpointException, match="has taken its place"):
        save(url, 3, Interrupted(lambda: save(url, 4)))
    assert load(url) == 4
    save(url, 5, Interrupted(lambda: (checkpoint.clear_unfinished(folder, older_than=3600), checkpoint.keep_last(folder, 1))))
    with pytest.raises(CheckpointException, match="overwrite is off"):
        save(url, 6, overwrite=False)
    assert load(url) == 5 and len(keys(address)) == count


def test_a_shared_writer_commits_no_other_saves_data(folder):
    save(folder, 1)
    writer = CheckpointWriter(folder)
    with pytest.raises(CheckpointException, match="has taken its place"):
        dcp.save({"step": 2}, storage_writer=writer, planner=Interrupted(lambda: writer.prepare_global_plan([])))
    assert load(folder) == 1


def test_a_cached_plan_never_writes_into_an_earlier_save(folder):
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    for step in range(3):
        save(f"{folder}/{step}", step, planner)
    assert [load(url) for url in checkpoint.list_checkpoints(folder)] == [0, 1, 2]


def test_a_slow_clock_does_not_hide_the_latest(folder, monkeypatch):
    assert checkpoint.latest(folder) is None
    save(f"{folder}/b", 1)
    monkeypatch.setattr(time, "time_ns", lambda: 1)
    save(f"{folder}/a", 2)
    assert checkpoint.latest(folder + "/") == f"{folder}/a"


def test_a_prefix_that_evicts_needs_consent():
    with remotedram.LocalNode("16MiB", mode="cache") as node:
        url = f"rdram://{node.address}/a"
        with pytest.raises(CheckpointException, match=r"DeniedError.*allow_loss"):
            save(url, 1)
        assert keys(node.address) == []
        save(url, 2, allow_loss=True)
        assert load(url) == 2
        remotedram.Client(node.address).delete(next(key for key in keys(node.address) if key.endswith("-0.0")))
        with pytest.raises(CheckpointException, match="is gone"):
            load(url)


def test_mistakes_are_named(address, folder):
    with pytest.raises(CheckpointException, match="no complete checkpoint"):
        load(folder)
    with pytest.raises(remotedram.InvalidError, match="use_collectives"):
        dcp.save({}, storage_writer=CheckpointWriter(folder), use_collectives=False)
    for call in (lambda: CheckpointWriter("/tmp/run"), lambda: checkpoint.keep_last(folder, 0)):
        with pytest.raises(remotedram.InvalidError):
            call()
    with pytest.raises(remotedram.ConflictError, match="different saves"):
        CheckpointReader(folder).prepare_global_plan([dcp.LoadPlan([], "one"), dcp.LoadPlan([], "other")])
    for head, text in [(b'{"format": 2}', "upgrade remotedram"), (b"[]", "not the head")]:
        remotedram.Client(address).put("run/a/" + _place.HEAD, head)
        with pytest.raises(remotedram.Error, match=text):
            checkpoint.keep_last(folder, 1)
        save(f"{folder}/b", 1)


def test_format_1_opens(address, checkout, rdram):
    subprocess.run([rdram, "restore", checkout / "python/tests/checkpoint1.backup", "--addr", address], check=True)
    assert load(checkpoint.latest(f"rdram://{address}/format1")) == 7
