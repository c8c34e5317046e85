# Needs Go, a C compiler, and micromamba, mamba or conda. The rest is installed
# from environment.yml into CACHE. UCX_HOME=/usr builds on an installed UCX instead.

CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/remotedram
ENV := $(CACHE)/env-$(firstword $(shell cksum environment.yml))
UCX_HOME ?= $(ENV)
UCX_LIB = $(patsubst %/,%,$(dir $(firstword $(wildcard $(addsuffix /libucp.so,$(UCX_HOME)/lib64 $(UCX_HOME)/lib/*-linux-gnu)) $(UCX_HOME)/lib/libucp.so)))

export CGO_ENABLED = 1
export CGO_CFLAGS = -O2 -g -I$(UCX_HOME)/include
export CGO_LDFLAGS = -L$(UCX_LIB) -Wl,-rpath,$(UCX_LIB)
GO_FLAGS = -trimpath -tags ucx

.PHONY: build env ucx generate

build: ucx
	go build $(GO_FLAGS) -o bin/rdram ./cmd/rdram

env:
	@tools/conda-env $(ENV) environment.yml

ucx: $(if $(filter $(ENV),$(UCX_HOME)),env)

generate: env
	$(ENV)/bin/protoc --go_out=paths=source_relative:. --go-grpc_out=paths=source_relative:. \
	  --plugin=protoc-gen-go=$$(go tool -n protoc-gen-go) \
	  --plugin=protoc-gen-go-grpc=$$(go tool -n protoc-gen-go-grpc) proto/node.proto
