# The newest Python, Zarr and PyTorch that the package is tested with, the programs that use it through fsspec, and transformers.
name: remotedram-python-newest
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - numpy
  - zarr=3.4
  - pytorch-cpu=2.14
  - fsspec
  - xarray
  - dask-core
  - distributed
  - pandas
  - ml_dtypes
  - safetensors
  - pyarrow
  - python-duckdb
  - datasets
  - lightning
  - transformers
  - h5netcdf
  - h5py
  - scipy
  - pytest
  - pytest-asyncio
  - hypothesis
