import itertools
import math
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import remotedram
from remotedram import versions, weights
from remotedram.weights import Shard, _load, _ranks


@pytest.fixture
def plain(address):
    with remotedram.Client(address) as client:
        yield client


def tensors_of(make):
    kinds = {str(dtype): make(7, 3).to(dtype) for dtype in (torch.bfloat16, torch.bool, torch.complex64, torch.int8, torch.float8_e4m3fn)}
    return kinds | {"large": make(5 << 20), "scalar": make(()), "empty": make(0, 3), "turned": make(5, 4).T}


def assert_same(got, want):
    assert list(got) == list(want)
    for name, tensor in want.items():
        assert (type(got[name]), got[name].dtype, got[name].shape) == (type(tensor), tensor.dtype, tensor.shape), name
        assert got[name].tolist() == tensor.tolist() if math.prod(tensor.shape) < 100 else (got[name] == tensor).all(), name


def test_tensors_and_arrays_come_back_as_they_were(client):
    arrays = {
        "bf16": np.arange(6).astype(ml_dtypes.bfloat16),
        "fortran": np.asfortranarray(np.arange(12.0).reshape(3, 4)),
        "0d": np.array(7),
    }
    saved = tensors_of(torch.randn) | arrays
    assert weights.publish(client, "model", saved, metadata={"step": "7"}) == weights.wait(client, "model") == 1
    loaded = weights.load(client, "model")
    assert_same(loaded, saved)
    assert (loaded.version, loaded.metadata) == (1, {"step": "7"})
    into = tensors_of(torch.zeros) | {name: np.zeros_like(array) for name, array in arrays.items()}
    weights.load(client, "model", into)
    assert_same(into, saved)
    weights.load(client, "model", other := {"bf16": torch.zeros(6, dtype=torch.bfloat16), "turned": np.zeros((4, 5), "float32")})
    assert other["bf16"].tolist() == list(range(6)) and other["turned"].tolist() == saved["turned"].tolist()


def test_a_model_is_filled_in_place_from_any_kept_version(plain):
    model, follower = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    first = model.weight.detach().clone()
    weights.publish(plain, "model", dict(model.named_parameters()), tags="first")
    model.reset_parameters()
    assert weights.publish(plain, "model", model.state_dict(), keep=1) == 2
    pending = follower(torch.ones(4, requires_grad=True)).sum()
    weights.load(plain, "model", follower.state_dict())
    assert torch.equal(follower.weight, model.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.backward()
    weights.load(plain, "model", dict(follower.named_parameters()), version="first")
    assert torch.equal(follower.weight, first)
    with torch.inference_mode():
        turned = torch.zeros(4, 4).T
    weights.load(plain, "model", {"weight": turned}, version=np.int64(1))
    assert torch.equal(turned, first)


def test_a_mismatch_changes_nothing(plain):
    weights.publish(plain, "model", {"a": np.ones(4, "float32"), "b": np.ones((2, 3), "float32"), "scalar": np.float32(2)})
    freed = torch.zeros(3, 2).T
    freed.untyped_storage().resize_(0)
    frozen = np.zeros((2, 3), "float32")
    frozen.flags.writeable = False
    for name, target in [
        ("b", np.zeros((3, 2), "float32")),
        ("b", np.zeros((2, 3), "int32")),
        ("b", np.zeros((2, 3), ">f4")),
        ("b", frozen),
        ("b", torch.zeros(3).expand(2, 3)),
        ("b", Shard(np.zeros((2, 3), "float32"), (1, 0), (2, 3))),
        ("c", np.zeros(4, "float32")),
        ("b", freed),
        ("scalar", np.float32(0)),
    ]:
        into = {"a": np.zeros(4, "float32"), name: target}
        with pytest.raises(remotedram.InvalidError, match=repr(name)):
            weights.load(plain, "model", into)
        assert not into["a"].any()


def test_what_is_no_model_is_not_published(plain, address, await_empty):
    whole = np.ones(1000)
    for tensors, error in [
        ({}, remotedram.InvalidError),
        ({"a": whole, "b": [1.0]}, TypeError),
        ({"a": np.array(["text"])}, remotedram.InvalidError),
        ({"a": Shard(whole, (0,), (1001,))}, remotedram.InvalidError),
        ({"a": torch.ones(3, device="meta")}, remotedram.InvalidError),
    ]:
        with pytest.raises(error):
            weights.publish(plain, "model", tensors)
    with pytest.raises(remotedram.InvalidError, match="step"):
        weights.publish(plain, "model", {"a": whole}, ranks=2)
    with pytest.raises(remotedram.NotFoundError):
        weights.load(plain, "model")
    await_empty(address)


def on_ranks(client, of_rank, step=1, **options):
    """Publishes from a thread for each rank, and returns what each has returned or raised."""
    with ThreadPoolExecutor(len(of_rank)) as pool:
        calls = [
            pool.submit(
                weights.publish,
                client,
                "model",
                tensors,
                rank=rank,
                ranks=np.int64(len(of_rank)),
                step=torch.tensor(step) if rank else step,
                **options,
            )
            for rank, tensors in reversed(list(enumerate(of_rank)))
        ]
    return [call.exception() or call.result() for call in reversed(calls)]


def test_any_sharding_loads_from_any_other(plain, seed, monkeypatch):
    chance = random.Random(seed)

    def shard(whole, box):
        return Shard(whole[box], [side.start for side in box], whole.shape)

    for step in range(1, 31):
        monkeypatch.setattr(_load, "_SHORTEST_RUN", chance.choice([1, 50, 256]))
        shape = [chance.randint(1, 9) for _ in range(chance.randint(1, 3))]
        whole = np.arange(math.prod(shape)).reshape(shape)
        cuts = [sorted({0, size, chance.randint(0, size)}) for size in shape]
        boxes = itertools.product(*([slice(*pair) for pair in itertools.pairwise(axis)] for axis in cuts))
        of_rank = [{"w": shard(whole, box), "replicated": whole} for box in boxes]
        assert on_ranks(plain, of_rank, step) == [step] * len(of_rank)
        assert versions.history(plain, "model")[-1].keys == len(of_rank) + 2
        box = tuple(slice(*sorted(chance.sample(range(size + 1), 2))) for size in shape)
        around = chance.choice([np.full, torch.full])(shape, -1)
        weights.load(plain, "model", {"w": shard(around, box)})
        want = np.full(shape, -1)
        want[box] = whole[box]
        assert around.tolist() == want.tolist() and np.array_equal(weights.load(plain, "model")["w"], whole)
    assert [entry.key for entry in plain.list()] == ["model"]


def test_a_reader_fetches_only_its_slices(plain, monkeypatch):
    whole = np.arange(512 * 1024, dtype="float32").reshape(512, 1024)
    weights.publish(plain, "model", {"w": whole})
    fetched, get_parts = [], versions.Snapshot.get_parts

    def counting(snapshot, key, parts):
        parts = list(parts)
        fetched.extend(len(buffer) for _, buffer in parts)
        return get_parts(snapshot, key, parts)

    monkeypatch.setattr(versions.Snapshot, "get_parts", counting)
    weights.load(plain, "model", {"w": Shard(columns := np.zeros((512, 128), "float32"), (0, 256), whole.shape)})
    assert np.array_equal(columns, whole[:, 256:384]) and sum(fetched) == columns.nbytes


def test_the_failure_of_any_rank_reaches_all_and_publishes_nothing(plain):
    def half(at, length=2, dtype="float32"):
        return {"w": Shard(np.ones(length, dtype), (at,), (4,))}

    for of_rank, text in [
        ([half(0), half(1)], "overlap"),
        ([half(0), half(2, 1)], "only 3 of its 4"),
        ([half(0), half(2, dtype="int32")], "on one rank"),
        ([half(3), half(2)], "not within"),
        ([half(0), half(2), half(3)], "not within"),
    ]:
        for error in on_ranks(plain, of_rank):
            assert isinstance(error, remotedram.InvalidError) and text in str(error)
    for rank in (0, 1):
        with pytest.raises(remotedram.DeadlineError, match=f"rank {1 - rank}"):
            weights.publish(plain, "model", half(0), rank=rank, ranks=2, step=1, timeout=0.1)
    assert on_ranks(plain, [half(0), half(2)]) == [1, 1]


def test_a_rank_that_has_followed_a_crashed_job_starts_over(plain):
    crashed = versions.begin(plain, "model")
    meeting = _ranks.Meeting(plain, "model", 2, "5", 60)
    convened = meeting.convene(crashed)
    convened.__enter__()
    with ThreadPoolExecutor() as pool:
        second = pool.submit(weights.publish, plain, "model", {"b": np.ones(100)}, rank=1, ranks=2, step=5)
        next(meeting.parts())
        assert weights.publish(plain, "model", {"a": np.ones(100)}, ranks=2, step=5) == second.result() == 1
    assert list(weights.load(plain, "model")) == ["a", "b"]
    convened.__exit__(None, None, None)
    crashed.abort()


def test_dtensors_are_published_and_loaded_by_their_ranks(processes, address, tmp_path, plain):
    command = [sys.executable, Path(__file__).with_name("sharded_weights.py")]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    job = [processes(*command, rank, tmp_path / "store", address, env=environment) for rank in range(2)]
    assert [rank.communicate(timeout=600)[0].splitlines()[-1:] for rank in job] == [["ok"]] * 2
    assert torch.equal(weights.load(plain, "model")["rows"], torch.arange(35.0).reshape(5, 7))


def test_safetensors_come_in_and_go_out(plain, tmp_path):
    saved = {name: tensor.contiguous() for name, tensor in tensors_of(torch.randn).items() if name != "torch.complex64"}
    parts = list(saved.items())
    for number, part in enumerate([parts[:3], parts[3:]]):
        safetensors.torch.save_file(dict(part), tmp_path / f"model-{number}.safetensors", {"format": "pt"})
    assert weights.import_safetensors(plain, "model", tmp_path) == weights.export_safetensors(plain, "model", tmp_path / "out") == 1
    exported = safetensors.torch.load_file(tmp_path / "out")
    assert_same({name: exported[name] for name in saved}, saved)
    with safetensors.safe_open(tmp_path / "out", "pt") as file:
        assert file.metadata() == {"format": "pt"}

    weights.publish(plain, "arrays", arrays := {"a": np.arange(5.0)})
    weights.export_safetensors(plain, "arrays", tmp_path / "out")
    weights.import_safetensors(plain, "arrays", tmp_path / "out", framework="numpy")
    assert_same(weights.load(plain, "arrays", version=2), arrays)
    (tmp_path / "out").write_bytes((tmp_path / "out").read_bytes()[:-1])
    with pytest.raises(remotedram.InvalidError, match="no safetensors file"):
        weights.import_safetensors(plain, "arrays", tmp_path / "out")


def test_format_1_opens(plain, address, checkout, rdram):
    subprocess.run([rdram, "restore", checkout / "python/tests/weights1.backup", "--addr", address], check=True)
    loaded = weights.load(plain, "format1")
    assert_same(loaded, {"sharded": np.arange(200, dtype="int16").reshape(10, 20), "torch": torch.tensor([1.5, -2], dtype=torch.bfloat16)})
    assert loaded.metadata == {"step": "7"}


def test_the_example_trains_while_three_workers_follow(checkout):
    output = subprocess.check_output([sys.executable, checkout / "examples/rollouts.py"], text=True, timeout=600)
    last = {line.split(":")[0]: line for line in output.splitlines()}
    assert len(last) == 4 and len({line.split("version ")[1] for line in last.values()}) == 1, output
