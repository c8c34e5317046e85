"""Holds CheckpointWriter and CheckpointReader to PyTorch's own FileSystemWriter and FileSystemReader."""

import contextlib
import dataclasses
import itertools
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from quantized import Quantized
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.utils._pytree import tree_map

from remotedram import checkpoint
from remotedram.checkpoint import CheckpointReader, CheckpointWriter

pytestmark = pytest.mark.filterwarnings("ignore")


class Tagged(torch.Tensor):
    pass


@pytest.fixture(autouse=True)
def safe_classes():
    with torch.serialization.safe_globals([Quantized, Tagged]):
        yield


DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.int64, torch.bool, torch.complex64]


def make_value(chance, numbers, dtype):
    """The kind and shape come from chance, and the contents from numbers."""
    shape = [chance.choice([0, 1, 3, 3, 8, 8]) for _ in range(chance.randrange(4))]
    plain = (torch.randn(shape, generator=numbers) * 20).to(dtype)
    number = int(torch.randint(1, 100, (), generator=numbers))
    return chance.choice(
        [
            lambda: plain,
            lambda: plain,
            lambda: plain.permute(tuple(reversed(range(len(shape))))),
            lambda: torch.stack([plain, plain], -1)[..., 1],
            lambda: plain.conj(),
            lambda: torch.nn.Parameter(plain, requires_grad=dtype.is_floating_point),
            lambda: plain.as_subclass(Tagged),
            lambda: Quantized(torch.randint(-9, 9, shape, generator=numbers, dtype=torch.int8), torch.tensor(number / 4)),
            lambda: {"lr": number / 7, "names": [f"é{number}", None], "nested": [plain]},
            lambda: {number, b"bytes"},
        ]
    )()


def make_state(layout, contents, dtype=None):
    chance, numbers = random.Random(layout), torch.Generator().manual_seed(contents)
    dtypes = [chance.choice(DTYPES) for _ in range(chance.randrange(8))]
    return {f"item.{i}": make_value(chance, numbers, dtype or own) for i, own in enumerate(dtypes)}


def comparable(state):
    def of(value):
        if isinstance(value, Quantized):
            return value.codes.tolist(), value.scale.item()
        return (type(value), value.dtype, value.shape, value.resolve_conj().tolist()) if isinstance(value, torch.Tensor) else value

    return tree_map(of, state)


class Casting(dcp.DefaultSavePlanner):
    def transform_object(self, write_item, value):
        return value.to(torch.bfloat16) if type(value) is torch.Tensor else super().transform_object(write_item, value)


class SavingThroughScratch(dcp.DefaultSavePlanner):
    scratch = torch.empty(512, dtype=torch.complex64)

    def transform_object(self, write_item, value):
        if type(value) is not torch.Tensor:
            return super().transform_object(write_item, value)
        return self.scratch.view(value.dtype)[: value.numel()].view(value.shape).copy_(value)


class LoadingThroughScratch(dcp.DefaultLoadPlanner):
    scratch = torch.empty(512, dtype=torch.complex64)

    def resolve_tensor(self, read_item):
        self.target = super().resolve_tensor(read_item)
        if type(self.target) is not torch.Tensor:
            return self.target
        return self.scratch.view(self.target.dtype)[: self.target.numel()].view(self.target.shape)

    def commit_tensor(self, read_item, tensor):
        self.target.detach().copy_(tensor)


planner_names = itertools.count()


def save(way, layout, writer):
    state = make_state(layout, 1)
    if way == "cached":
        # PyTorch keeps plans by the name of the planner's class. The second save has other types than the plan.
        planner = type(f"Cached{next(planner_names)}", (dcp.DefaultSavePlanner,), {})(enable_plan_caching=True)
        for one in (make_state(layout, 3, torch.float16), make_state(layout, 1, torch.bfloat16)):
            dcp.save(one, storage_writer=writer(), planner=planner)
    elif way == "async":
        dcp.async_save(state, storage_writer=writer()).result()
    elif way == "alone":
        dcp.save(state, storage_writer=writer(), use_collectives=False)
    else:
        planners = {"plain": None, "casting": Casting(), "scratch": SavingThroughScratch()}
        dcp.save(state, storage_writer=writer(), planner=planners[way])


def load(way, layout, reader):
    state = make_state(layout, 2, torch.float64 if way == "cast" else None)
    dcp.load(state, storage_reader=reader, planner=LoadingThroughScratch() if way == "scratch" else None)
    return comparable(state)


@pytest.mark.parametrize("saving", ["plain", "casting", "scratch", "cached", "async", "alone"])
def test_what_round_trips_through_files_does_through_the_store(address, tmp_path, monkeypatch, seed, saving):
    chance, compared = random.Random(seed), 0
    for number in range(25):
        layout, loading = chance.getrandbits(32), chance.choice(["plain", "cast", "scratch"])
        folder, url = tmp_path / str(number), f"rdram://{address}/{number}"
        want = None
        with contextlib.suppress(Exception, CheckpointException):
            save(saving, layout, lambda folder=folder: dcp.FileSystemWriter(folder, sync_files=False))
            want = load(loading, layout, dcp.FileSystemReader(folder))
        if want is None:
            continue
        save(saving, layout, lambda url=url: CheckpointWriter(url))
        assert load(loading, layout, CheckpointReader(url)) == want, (layout, loading)
        compared += 1
        if saving != "alone":
            checkpoint.export_checkpoint(url, folder / "exported")
            assert load(loading, layout, dcp.FileSystemReader(folder / "exported")) == want, (layout, loading)
            checkpoint.import_checkpoint(folder, f"{url}-imported")
            assert load(loading, layout, CheckpointReader(f"{url}-imported")) == want, (layout, loading)
    assert compared >= 10


@pytest.fixture(params=["files", "store"])
def storage(request, address, tmp_path):
    """A writer, a reader, and a place for them."""
    if request.param == "files":
        return dcp.FileSystemWriter, dcp.FileSystemReader, str(tmp_path)
    return CheckpointWriter, CheckpointReader, f"rdram://{address}/run"


def test_attributes_and_ids(storage):
    writer_of, reader_of, place = storage

    class Watching(dcp.DefaultSavePlanner):
        def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
            assert str(storage_meta.checkpoint_id) == f"{place}/b"
            super().set_up_planner(state_dict, storage_meta, is_coordinator)

    writer, reader = writer_of(f"{place}/a"), reader_of(f"{place}/a")
    dcp.save({"w": torch.ones(3), "step": 1}, storage_writer=writer, checkpoint_id=f"{place}/b", planner=Watching())
    dcp.load(state := {"step": 0}, storage_reader=reader, checkpoint_id=f"{place}/b")
    metadata = reader.read_metadata()
    assert state == {"step": 1} and str(writer.path) == str(reader.path) == f"{place}/b"
    assert metadata.version == dcp.filesystem.CURRENT_DCP_VERSION and metadata.planner_data == {"w": ("w",), "step": ("step",)}
    assert (metadata.storage_meta.save_id, metadata.storage_meta.load_id) == (writer.save_id, reader.load_id)
    assert all(item.relative_path and item.offset >= 0 and item.length >= 12 for item in metadata.storage_data.values())
    assert reader.storage_data.keys() == metadata.storage_data.keys()


def test_a_subclass_of_the_reader_may_rename_items(storage):
    writer_of, reader_of, place = storage
    other = {"a": "b", "b": "a"}

    class Swapping(reader_of):
        def read_metadata(self, **options):
            metadata = super().read_metadata(**options)
            metadata.storage_data = {
                dataclasses.replace(index, fqn=other[index.fqn]): item for index, item in metadata.storage_data.items()
            }
            return metadata

    dcp.save({"a": torch.tensor(1), "b": torch.tensor(2)}, storage_writer=writer_of(place))
    dcp.load(state := {"a": torch.tensor(0), "b": torch.tensor(0)}, storage_reader=Swapping(place))
    assert state == {"a": 2, "b": 1}


def test_exception_types(storage):
    writer_of, reader_of, place = storage

    class Misplanning(dcp.DefaultLoadPlanner):
        def finish_plan(self, plan):
            return dcp.LoadPlan([dataclasses.replace(item, lengths=torch.Size([2])) for item in plan.items])

        def transform_tensor(self, read_item, tensor):
            return tensor

    def load(state, planner=None):
        dcp.load(state, storage_reader=reader_of(place), planner=planner)

    with pytest.raises(FileNotFoundError):
        reader_of(place).read_metadata()
    dcp.save({"w": torch.ones(3)}, storage_writer=writer_of(place))
    for kind, call in [
        (RuntimeError, lambda: dcp.save({}, storage_writer=writer_of(place, overwrite=False))),
        (NotImplementedError, lambda: dcp.save({"w": torch.eye(2).to_sparse()}, storage_writer=writer_of(f"{place}/sparse"))),
        (RuntimeError, lambda: load({"other": torch.ones(3)})),
        (ValueError, lambda: load({"w": torch.ones(4)})),
        (AssertionError, lambda: load({"w": torch.ones(3)}, Misplanning())),
    ]:
        with pytest.raises(CheckpointException) as caught:
            call()
        assert isinstance(caught.value.failures[0][0], kind)


def test_a_load_is_an_in_place_change_to_autograd(storage):
    writer_of, reader_of, place = storage
    weight = torch.ones(3, requires_grad=True)
    dcp.save({"w": weight}, storage_writer=writer_of(place))
    loss = (weight * weight).sum()
    dcp.load({"w": weight}, storage_reader=reader_of(place))
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_a_save_in_another_process(address, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    url = f"rdram://{address}/run"
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        dcp.async_save(
            {"w": torch.ones(3)}, storage_writer=CheckpointWriter(url), async_checkpointer_type=AsyncCheckpointerType.PROCESS
        ).result()
        dcp.load(state := {"w": torch.zeros(3)}, checkpoint_id=url)
    finally:
        torch.distributed.destroy_process_group()
    assert state["w"].all()
