import collections
import gc
import math
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from quantized import Quantized
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

import remotedram
from remotedram import _tensor_batches, checkpoint, versions
from remotedram._saves.place import HEAD
from remotedram.checkpoint import CheckpointReader, CheckpointWriter, _load

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def folder(address):
    return f"rdram://{address}/run"


def save(url, value, planner=None, **options):
    dcp.save({"w": torch.full((1000,), value), "step": value}, storage_writer=CheckpointWriter(url, **options), planner=planner)


def save_by_id(url, value, planner=None):
    dcp.save({"w": torch.full((1000,), value), "step": value}, checkpoint_id=url, planner=planner)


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
    # The survivor has freed the failed save as it ended.
    assert versions.transactions(remotedram.Client(cluster.address)) == []
    assert checkpoint.keep_last(folder, 1) == [f"{folder}/step-9"]
    assert all(key.startswith(("run/step-10/", "run-by-rank/")) for key in keys(cluster.address))
    # The sharded checkpoint goes through PyTorch's own format, and back.
    checkpoint.export_checkpoint(f"{folder}/step-10", tmp_path / "exported")
    checkpoint.import_checkpoint(tmp_path / "exported", f"{folder}/step-10")
    cluster.nodes[0].kill()
    assert run("restore", 3) == [(digest, 0)] * 3


def test_a_save_outlasts_a_node(cluster):
    class Killing(dcp.DefaultSavePlanner):
        def resolve_data(self, write_item):
            if write_item.index.fqn == "50":
                cluster.nodes[1].send_signal(signal.SIGSTOP)  # so that writes are sent, and never answered
            return super().resolve_data(write_item)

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
    for _ in range(100):
        monkeypatch.setattr(_load, "SHORTEST_RUN", chance.choice([1, 50, 1 << 16]))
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
        # A load that misses a part leaves the model alone.
        dcp.save({"a": torch.ones(10), "b": torch.ones(2 << 20)}, storage_writer=CheckpointWriter(url + "-large", allow_loss=True))
        remotedram.Client(node.address).put("crowd", bytes(10 << 20))
        model = {"a": torch.zeros(10), "b": torch.zeros(2 << 20)}
        with pytest.raises(CheckpointException, match=r"is gone|no complete checkpoint"):
            dcp.load(model, storage_reader=CheckpointReader(url + "-large"))
        assert not model["a"].any() and not model["b"].any()


def test_mistakes_are_named(address, folder):
    with pytest.raises(CheckpointException, match="no complete checkpoint"):
        load(folder)
    for call in (lambda: CheckpointWriter("/tmp/run"), lambda: checkpoint.keep_last(folder, 0)):
        with pytest.raises(remotedram.InvalidError):
            call()
    with pytest.raises(remotedram.ConflictError, match="different saves"):
        CheckpointReader(folder).prepare_global_plan([dcp.LoadPlan([], "one"), dcp.LoadPlan([], "other")])
    for head, text in [(b'{"format": 4}', "upgrade remotedram"), (b"[]", "not the head")]:
        remotedram.Client(address).put("run/a/" + HEAD, head)
        with pytest.raises(remotedram.Error, match=text):
            checkpoint.keep_last(folder, 1)
        save(f"{folder}/b", 1)


def test_format_1_opens(address, checkout, rdram):
    subprocess.run([rdram, "restore", checkout / "python/tests/checkpoint1.backup", "--addr", address], check=True)
    url = checkpoint.latest(f"rdram://{address}/format1")
    assert load(url) == 7
    with pytest.raises(CheckpointException):
        save(url, 8, Interrupted(lambda: 1 / 0))
    assert checkpoint.clear_unfinished(url) == [] and load(url) == 7
    save(url, 8)
    assert load(url) == 8 and keys(address) == [url.split("/", 3)[3] + "/" + HEAD]
    # A restore brings the old checkpoint back in place of the new one.
    subprocess.run([rdram, "restore", checkout / "python/tests/checkpoint1.backup", "--addr", address], check=True)
    save(f"rdram://{address}/format1/later", 9)
    assert load(url) == 7 and checkpoint.keep_last(f"rdram://{address}/format1", 1) == [url] and len(keys(address)) == 1


@pytest.mark.parametrize("number", [2, 3])
def test_later_formats_open(address, checkout, rdram, number):
    subprocess.run([rdram, "restore", checkout / f"python/tests/checkpoint{number}.backup", "--addr", address], check=True)
    state = {"cast": torch.zeros(4), "quantized": Quantized(torch.zeros(2, dtype=torch.int8), torch.tensor(1.0)), "step": None}
    with torch.serialization.safe_globals([Quantized]):
        dcp.load(state, checkpoint_id=checkpoint.latest(f"rdram://{address}/format{number}"))
    assert (state["cast"].tolist(), state["step"]) == ([1, 2, 3, 4], 7)
    assert (state["quantized"].codes.tolist(), state["quantized"].scale) == ([1, 2], 0.25)


@pytest.mark.usefixtures("no_disk_sync")
def test_a_save_by_id_is_listed_loaded_and_pruned(address, folder, rdram, tmp_path):
    def by_id(step):
        save_by_id(f"{folder}/step-{step}", step)

    save(f"{folder}/step-9", 9)
    by_id(10)
    assert load(checkpoint.latest(folder)) == 10
    save(f"{folder}/step-20", 20)
    dcp.load(state := {"step": None}, checkpoint_id=checkpoint.latest(folder))
    assert state == {"step": 20}
    by_id(100)

    # A restore writes the keys again, in the order of their names.
    subprocess.run([rdram, "backup", folder, tmp_path / "saved"], check=True)
    subprocess.run([rdram, "restore", tmp_path / "saved", "--addr", address], check=True)
    assert [load(url) for url in checkpoint.list_checkpoints(folder)] == [9, 10, 20, 100]

    # At one URL, the later save counts, whatever its format.
    by_id(9)
    save(f"{folder}/step-100", 101)
    assert [load(url) for url in checkpoint.list_checkpoints(folder)] == [10, 20, 9, 101]
    assert len(checkpoint.keep_last(folder, 1)) == 3
    assert all(key.startswith("run/step-100/.") for key in keys(address))


@pytest.fixture
def no_disk_sync(monkeypatch):
    """PyTorch 2.10 syncs all of the host's disks after each file that has no descriptor."""
    monkeypatch.setattr(os, "sync", lambda: None)


@pytest.mark.usefixtures("no_disk_sync")
def test_files_that_are_not_a_whole_checkpoint_never_displace_one(address, folder):
    client = remotedram.Client(address)
    save(f"{folder}/good", 1)
    save_by_id(f"{folder}/broken", 2)
    with pytest.raises(CheckpointException):
        save_by_id(f"{folder}/broken", 3, Interrupted(lambda: 1 / 0))
    save_by_id(f"{folder}/mixed", 4)
    fsspec.filesystem("rdram", address=address).pipe("/run/mixed/__0_0.distcp", client.get("run/mixed/__0_0.distcp"))
    client.put("run/logs/.metadata", b"of another program")
    assert checkpoint.keep_last(folder, 1) == [] and checkpoint.latest(folder) == f"{folder}/good"
    with pytest.raises(CheckpointException, match="a later save has replaced it"):
        load(f"{folder}/mixed")

    # Files that come from elsewhere have no time of their own.
    for name in (".metadata", "__0_0.distcp"):
        client.put(f"run/uploaded/{name}", client.get(f"run/mixed/{name}"))
    assert checkpoint.keep_last(folder, 1) == [] and load(f"{folder}/uploaded") == 4
    with pytest.raises(remotedram.Error, match="run/uploaded' may be the newest"):
        checkpoint.latest(folder)


@pytest.mark.usefixtures("no_disk_sync")
def test_saves_by_id_keep_their_order_through_slow_clocks_and_moves(address, folder, monkeypatch):
    save(f"{folder}/step-9", 8)
    monkeypatch.setattr(time, "time_ns", lambda: 1)
    for step in (9, 20, 100):
        save_by_id(f"{folder}/step-{step}", step)
    fsspec.filesystem("rdram", address=address).mv("/run", "/moved", recursive=True)
    assert [load(url) for url in checkpoint.list_checkpoints(f"rdram://{address}/moved")] == [9, 20, 100]


def test_a_save_by_id_that_is_cleared_fails(address, folder):
    class Cleared(FsspecWriter):
        def finish(self, metadata, results):
            assert checkpoint.clear_unfinished(folder, older_than=3600) == []
            assert checkpoint.clear_unfinished(folder) == [f"{folder}/a"] and keys(address) == []
            super().finish(metadata, results)

    with pytest.raises(CheckpointException, match="was deleted during its save"):
        dcp.save({"step": 1}, storage_writer=Cleared(f"{folder}/a", sync_files=False))
    assert checkpoint.latest(folder) is None


def test_a_save_that_is_overtaken_before_it_writes_spares_the_later_one(address, folder):
    later = CheckpointWriter(folder)

    class Overtaken(dcp.DefaultSavePlanner):
        def finish_plan(self, plan):
            later.prepare_global_plan([])
            return plan

    with pytest.raises(CheckpointException, match="has taken its place"):
        save(folder, 1, Overtaken())
    gc.collect()
    later.finish(dcp.Metadata({}), [])
    assert checkpoint.latest(f"rdram://{address}") == folder


def test_a_load_that_fails_elsewhere_gives_up_its_lease(address, folder, await_empty):
    class Failing(dcp.DefaultLoadPlanner):
        def finish_plan(self, plan):
            raise ZeroDivisionError

    save(folder, 1)
    with pytest.raises(CheckpointException):
        dcp.load({"step": None}, checkpoint_id=folder, planner=Failing())
    gc.collect()
    remotedram.Client(address).delete_prefix("")
    await_empty(address)


def test_a_load_by_id_has_fsspecs_options(folder, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "rdram", {"transport": "pigeon", "allow_loss": True})
    with pytest.raises(remotedram.InvalidError, match="pigeon"):
        dcp.load({}, checkpoint_id=folder)


Pair = collections.namedtuple("Pair", "first second")


def test_an_asynchronous_save_keeps_the_types_of_tuples(folder):
    dcp.async_save({"nested": {"pair": Pair(1, torch.Size([2]))}}, storage_writer=CheckpointWriter(folder)).result()
    dcp.load(state := {"nested": {"pair": None}}, checkpoint_id=folder)
    assert type(state["nested"]["pair"].second) is torch.Size


def test_a_save_without_collectives_loads_but_is_not_known_to_be_whole(folder):
    save(f"{folder}/a", 1)
    state = {"w": torch.full((1000,), 2), "step": 2}
    with pytest.raises(remotedram.InvalidError, match="cannot replace"):
        dcp.save(state, storage_writer=CheckpointWriter(f"{folder}/a"), use_collectives=False)
    dcp.save(state, storage_writer=CheckpointWriter(f"{folder}/b"), use_collectives=False)
    assert load(f"{folder}/b") == 2
    with pytest.raises(remotedram.Error, match="run/b' may be the newest"):
        checkpoint.latest(folder)
    save(f"{folder}/c", 3)
    assert load(checkpoint.latest(folder)) == 3


def test_a_failed_save_frees_its_pieces(stored_bytes):
    with remotedram.LocalNode("64MiB") as node:
        url = f"rdram://{node.address}/a"
        save(url, 1)
        before, writer = stored_bytes(node.address), CheckpointWriter(url)
        with pytest.raises(CheckpointException, match="FullError"):
            dcp.save({str(i): torch.ones(1 << 18) for i in range(96)}, storage_writer=writer)
        assert stored_bytes(node.address) == before and load(url) == 1


def test_a_rank_frees_what_it_wrote_after_another_failed(address, folder, await_empty):
    def as_rank(planner):
        planner.set_up_planner({"w": torch.ones(10), "step": 1})
        plan = dcp.SavePlan(planner.create_local_plan().items, storage_data=coordinator.save_id)
        return lambda: CheckpointWriter(folder).write_data(plan, planner)

    def fail_other_rank():
        with pytest.raises(ZeroDivisionError):
            as_rank(Interrupted(lambda: 1 / 0))()

    coordinator = CheckpointWriter(folder)
    coordinator.prepare_global_plan([])
    as_rank(Interrupted(fail_other_rank))()
    await_empty(address)


def test_what_a_killed_job_has_left_is_cleared(run, address, folder, await_empty):
    script = """
        import os, sys
        from remotedram.checkpoint import CheckpointWriter

        writer = CheckpointWriter(sys.argv[1])
        writer.prepare_global_plan([])
        writer._transaction.put("item", bytes(1000))
        os._exit(0)
        """
    run(script, f"{folder}/a")
    # This is what a killed job left in formats 1 and 2.
    pending = b'{"format": 2, "saved": null, "pending": {"id": "1", "began_ns": 1}}'
    remotedram.Client(address).put_many({"run/b/.checkpoint": pending, "run/b/.saves/1/piece": b""})
    assert checkpoint.clear_unfinished(folder) == [f"{folder}/a", f"{folder}/b"]
    await_empty(address)


class Unknown:
    pass


@pytest.mark.parametrize("fault", ["item", "file", "class"])
def test_a_load_that_cannot_succeed_leaves_the_model_alone(address, folder, monkeypatch, fault):
    monkeypatch.setattr(_tensor_batches, "BATCH_VALUES", 1)
    state = {"a": torch.ones(10), "b": torch.ones(10), "z": Unknown()}
    if fault == "file":
        dcp.save(state, storage_writer=FsspecWriter(folder, single_file_per_rank=False, sync_files=False))
    else:
        dcp.save(state, storage_writer=CheckpointWriter(folder))
    if fault == "class":
        monkeypatch.delitem(globals(), "Unknown")
    elif fault == "file":
        remotedram.Client(address).delete(next(key for key in keys(address) if key.endswith("_1.distcp")))
    else:
        client = remotedram.Client(address)
        with versions.open(client, "run/" + HEAD) as snapshot:
            item = next(entry.key for entry in snapshot.list() if entry.key.endswith("-2"))
        with versions.begin(client, "run/" + HEAD) as transaction:
            transaction.delete(item)
            transaction.commit(meta=client.stat("run/" + HEAD).meta)
    model = {"a": torch.zeros(10), "b": torch.zeros(10), "z": None}
    with pytest.raises(CheckpointException, match="Unknown" if fault == "class" else "is gone"):
        dcp.load(model, storage_reader=CheckpointReader(folder))
    assert not model["a"].any() and not model["b"].any()


def test_a_checkpoint_that_is_pruned_during_a_load_loads_whole(address, folder):
    class Pruning(dcp.DefaultLoadPlanner):
        def commit_tensor(self, read_item, tensor):
            checkpoint.keep_last(folder, 1)

    dcp.save({"a": torch.ones(10), "b": torch.ones(10)}, storage_writer=CheckpointWriter(f"{folder}/old"))
    save(f"{folder}/new", 2)
    dcp.load(model := {"a": torch.zeros(10), "b": torch.zeros(10)}, storage_reader=CheckpointReader(f"{folder}/old"), planner=Pruning())
    assert model["a"].all() and model["b"].all()
    assert all(key.startswith("run/new/") for key in keys(address))


def test_a_checkpoint_is_moved_and_copied_as_files_are(address, folder):
    save(f"{folder}/a", 1)
    files = fsspec.filesystem("rdram", address=address)
    files.cp("/run/a", "/run/b", recursive=True)
    files.mv("/run", "/moved", recursive=True)
    assert [load(url) for url in checkpoint.list_checkpoints(f"rdram://{address}/moved")] == [1, 1] and len(keys(address)) == 2


@pytest.mark.usefixtures("no_disk_sync")
def test_a_save_by_id_whose_metadata_is_striped_is_complete(cluster):
    url = f"rdram://{cluster.address}/run/a"
    save(url, 1)
    # The long name makes the metadata long.
    dcp.save({"w": torch.full((1000,), 2), "step": 2, "n" * (9 << 20): 0}, checkpoint_id=url)
    assert load(checkpoint.latest(f"rdram://{cluster.address}/run")) == 2
