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

.PHONY: build demo test test-rdma test-long fuzz bench lint programs env ucx generate

build: ucx
	go build $(GO_FLAGS) -ldflags '-X github.com/remotedram/remotedram/internal/version.stamp=$(word 2,$(shell tools/version))' -o bin/rdram ./cmd/rdram

demo: build
	bin/rdram demo

# What tests start as processes.
PROGRAMS = $(CURDIR)/bin/test
export RDRAM_TEST_RDRAM = $(PROGRAMS)/rdram
export RDRAM_TEST_ACTOR = $(PROGRAMS)/actor
export RDRAM_TEST_UNVALIDATED_ACTOR = $(PROGRAMS)/unvalidated_actor

programs: ucx
	go build $(GO_FLAGS) -o $(PROGRAMS)/ ./cmd/rdram ./tests/actor
	go build $(GO_FLAGS),planted_unvalidated -o $(RDRAM_TEST_UNVALIDATED_ACTOR) ./tests/actor

test: GO_FLAGS := -race $(GO_FLAGS)
test: programs lint
	go test $(GO_FLAGS) -timeout 20m ./...

RDMA_TESTS = client server tests
test-rdma: programs
	go test $(GO_FLAGS) -c -o $(PROGRAMS)/ $(addprefix ./,$(RDMA_TESTS))
	tools/rdma-vm $(CACHE) bash -ec 'for name in $(RDMA_TESTS); do $(PROGRAMS)/$$name.test -test.v; done'

test-long: programs
	go test $(GO_FLAGS),long -count 1 -timeout 1h -v -run FiveGiB ./tests

FUZZ_TIME ?= 30s
fuzz: ucx
	git grep -o '^func Fuzz\w*' -- '*_test.go' | while IFS=' ' read -r file name; do \
	  go test $(GO_FLAGS) -run '^$$' -fuzz "^$$name$$" -fuzztime $(FUZZ_TIME) ./$${file%/*} || exit; done

bench: programs
	@tools/conda-env $(CACHE)/strace strace
	PATH=$(CACHE)/strace/bin:$$PATH go test $(GO_FLAGS) -run '^$$' -bench . -benchtime 3s ./bench

lint: env
	go vet $(GO_FLAGS),long ./...
	CGO_ENABLED=0 go vet ./...
	$(ENV)/bin/golangci-lint run
	$(ENV)/bin/ruff check .
	$(ENV)/bin/shellcheck .ci/run tools/*

env:
	@tools/conda-env $(ENV) environment.yml

ucx: $(if $(filter $(ENV),$(UCX_HOME)),env)

generate: env
	$(ENV)/bin/protoc --go_out=paths=source_relative:. --go-grpc_out=paths=source_relative:. \
	  --plugin=protoc-gen-go=$$(go tool -n protoc-gen-go) \
	  --plugin=protoc-gen-go-grpc=$$(go tool -n protoc-gen-go-grpc) proto/node.proto
