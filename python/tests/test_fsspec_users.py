"""Programs that know the store only through fsspec. They are installed only in the newest environment."""

import datasets
import duckdb
import fsspec
import h5py
import lightning
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pytest
import torch
import xarray

import remotedram


@pytest.fixture
def fs(address):
    return fsspec.filesystem("rdram", address=address)


@pytest.mark.parametrize("form", ["data/sales", "/data/sales", "{address}/data/sales"])
def test_pyarrow_datasets(fs, address, form):
    path, table = form.format(address=address), pa.table({"amount": range(6), "year": pa.array([1, 1, 2, 2, 3, 3], pa.int32())})
    options = {"filesystem": fs, "format": "parquet"}
    for _ in range(2):
        pa.dataset.write_dataset(
            table, path, partitioning=["year"], partitioning_flavor="hive", existing_data_behavior="delete_matching", **options
        )
    assert pa.dataset.dataset(path, partitioning="hive", **options).to_table().sort_by("amount") == table
    assert remotedram.Client(address).exists("data/sales/year=2/part-0.parquet")


def test_duckdb(fs, address):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        database.register_filesystem(fs)
        # Its cache of files must notice the second, which has the same size.
        for first in (10, 20):
            for name, kind in (("a.parquet", "parquet"), ("a.csv", "csv")):
                database.execute(f"copy (from range({first}, {first} + 3)) to 'rdram://{address}/t/{name}' (format {kind})")
                query = f"select sum(range) from read_{kind}('rdram://{address}/t/*.{kind}')"
                assert database.execute(query).fetchall() == [(3 * first + 3,)]


@pytest.mark.parametrize("streaming", [False, True])
def test_hugging_face_datasets(address, tmp_path, monkeypatch, streaming):
    # It would otherwise report each load to a server.
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)

    def load(host):
        files = f"rdram://{host}/data/*.csv"
        return datasets.load_dataset("csv", data_files=files, split="train", streaming=streaming, cache_dir=str(tmp_path))

    with remotedram.LocalNode("16MiB") as default:
        monkeypatch.setenv("RDRAM_ADDR", default.address)
        remotedram.Client().put("data/a.csv", b"x\n0\n")
        for value in (1, 2):
            remotedram.Client(address).put("data/a.csv", b"x\n%d\n" % value)
            assert list(load(address)) == [{"x": value}]
        assert list(load(default.address)) == [{"x": 0}]


def test_a_hugging_face_dataset_is_saved_and_loaded(address):
    datasets.Dataset.from_dict({"x": [1, 2]}).save_to_disk(url := f"rdram://{address}/saved")
    assert datasets.load_from_disk(url).to_dict() == {"x": [1, 2]}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.filterwarnings("ignore")
def test_lightnings_checkpoint_callback(fs, address):
    folder = f"rdram://{address}/run"

    def fit(epochs, resume):
        callback = lightning.pytorch.callbacks.ModelCheckpoint(folder, save_last=True)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer, model = lightning.Trainer(max_epochs=epochs, callbacks=[callback], accelerator="cpu", **quiet), Model()
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(4, 2), batch_size=2, num_workers=1), ckpt_path=resume)
        return model

    fit(2, None)
    model = fit(3, f"{folder}/last.ckpt")
    assert fs.ls("run", detail=False) == ["run/epoch=2-step=6.ckpt", "run/last.ckpt"]
    assert torch.equal(Model.load_from_checkpoint(f"{folder}/last.ckpt").layer.weight, model.layer.weight)


@pytest.mark.parametrize("engine", ["scipy", "h5netcdf"])
@pytest.mark.parametrize("length", [10, 1_200_000])
def test_netcdf(address, engine, length):
    dataset, url = xarray.Dataset({"t": ("x", np.arange(float(length)))}), f"rdram://{address}/t.nc"
    with fsspec.open(url, "wb") as file:
        dataset.to_netcdf(file, engine=engine)
    with fsspec.open(url) as file, xarray.open_dataset(file, engine=engine) as read:
        assert read.equals(dataset)


def test_hdf5_is_written_and_then_changed(fs):
    with fs.open("/a.h5", "w+b") as file, h5py.File(file, "w") as hdf:
        hdf.create_dataset("a", data=np.arange(1000), chunks=(10,), compression="gzip")
    with fs.open("/a.h5", "r+b") as file, h5py.File(file, "r+") as hdf:
        hdf["a"][0] = 1000
    with fs.open("/a.h5") as file, h5py.File(file) as hdf:
        assert hdf["a"][:].tolist() == [1000, *range(1, 1000)]
