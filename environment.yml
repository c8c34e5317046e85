# What `make` installs. Go and a C compiler come from the host.
name: remotedram
channels:
  - conda-forge
  - nodefaults
dependencies:
  - ucx=1.22
  - libprotobuf=7.35.1 # protoc
  - golangci-lint=2.12
  - ruff=0.16
  - shellcheck=0.11
