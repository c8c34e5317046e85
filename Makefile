# Needs Go, gcc and g++, and micromamba, mamba or conda. The rest is installed into CACHE.
# UCX_HOME=/usr builds on an installed UCX instead of conda-forge's.

CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/remotedram
ENV = $(CACHE)/env-$(firstword $(shell cksum environment.yml))
PYTHON_ENV = $(CACHE)/python-$(firstword $(shell cksum python/environment.yml))
NEWEST_PYTHON_ENV = $(CACHE)/newest-python-$(firstword $(shell cksum python/environment-newest.yml))
UCX_HOME ?= $(ENV)
PREFIX ?= /usr/local
$(foreach name,CACHE UCX_HOME,$(if $(filter 1,$(words $($(name)))),,$(error $(name) is "$($(name))"; set it to a path without spaces)))
override CACHE := $(abspath $(CACHE))
override UCX_HOME := $(abspath $(UCX_HOME))
# UCX warns about a variable of this name, and bin/bazel sets it for itself.
unexport UCX_HOME
UCX_LIB = $(patsubst %/,%,$(dir $(firstword $(wildcard $(addsuffix /libucp.so,$(UCX_HOME)/lib64 $(UCX_HOME)/lib/*-linux-gnu)) $(UCX_HOME)/lib/libucp.so)))

export CGO_ENABLED = 1
export CGO_CFLAGS = -O2 -g -I$(UCX_HOME)/include
export CGO_LDFLAGS = -L$(UCX_LIB) -Wl,-rpath-link,$(UCX_LIB)
GO_FLAGS = -trimpath -tags ucx -ldflags '-r $(UCX_LIB) -X github.com/remotedram/remotedram/internal/base/version.stamp=$(word 2,$(shell tools/version))'

# `make planted` builds programs with deliberate bugs into this folder.
export RDRAM_TEST_BUGGY_PROGRAMS = $(CURDIR)/bin/planted

# The S3 server of the tests.
SEAWEED = $(CACHE)/seaweedfs-4.18
export RDRAM_TEST_WEED = $(SEAWEED)/bin/weed

# CI runs every test again, whatever is cached.
BAZEL_TEST = "$(CURDIR)/bin/bazel" test --define=use_system_ucx=true $(if $(CI),--nocache_test_results --noshow_progress)
VERBOSE = --test_output=streamed --test_arg=-test.v --nocache_test_results
pytest = PYTHONPATH="$(CURDIR)/bin/python" PYTHONDONTWRITEBYTECODE=1 $(1)/bin/python -m pytest $(PYTEST_FLAGS)
python_tests = $(patsubst %,python/tests/test_%.py,$(1))
# conda-forge has TensorStore only for Python 3.11, and these files import it.
ONLY_OLDEST = $(call python_tests,backing install interop orbax security storage tensorstore)
# Only the newest environment has the programs that these files drive.
ONLY_NEWEST = $(call python_tests,fsspec_users kvcache_transformers)
ON_BOTH = $(filter-out $(ONLY_OLDEST) $(ONLY_NEWEST),$(sort $(wildcard $(call python_tests,*))))

VALKEY = $(CACHE)/valkey-9.1
VALKEY_CLIENT = $(CACHE)/redis-py
MPI = $(CACHE)/openmpi-5
RCLONE = $(CACHE)/rclone-1.73
export RDRAM_TEST_RCLONE = $(RCLONE)/bin/rclone
BENCH_PATH = $(PYTHON_ENV)/bin:$(VALKEY)/bin:$(CACHE)/memcached/usr/bin:$(CACHE)/strace/bin:$(PATH)
GO_BENCH = PATH="$(BENCH_PATH)" RDRAM_TEST_RDRAM="$(CURDIR)/bin/rdram" \
  go test $(GO_FLAGS) -v -timeout 2h -run '^$$' -bench '$(or $(value BENCH),.)' -benchtime 1x

.NOTPARALLEL:
.PHONY: build demo install wheel test test-bazel test-properties test-simulation test-python test-oldest test-outside test-rdma test-long test-ucx-source
.PHONY: test-sim check test-source test-pure-go test-chaos planted test-cuda dist test-dist soak installed-wheel fuzz bench bench-costs lint lint-go generate bazel env python-env s3-server rclone ucx

# Go alone builds this, so trying the product takes no Bazel.
build: ucx
	go build $(GO_FLAGS) -o bin/rdram ./cmd/rdram

demo: build
	bin/rdram demo

install: ucx
	tools/install "$(DESTDIR)$(patsubst ~%,$(HOME)%,$(PREFIX))" $(UCX_LIB) $(if $(filter $(ENV),$(UCX_HOME)),bundle,link) $(CACHE)

wheel: python-env
	rm -rf bin/wheel
	$(PYTHON_ENV)/bin/python -m pip wheel --quiet --no-index --no-deps --wheel-dir bin/wheel .

dist:
	rm -rf bin/dist
	$(MAKE) install PREFIX=bin/dist/remotedram DESTDIR=
	tools/dist bin/dist

# The quick loop: the linters, and the tests that start no other process. Go skips those whose inputs have not changed.
check: lint test-source s3-server
	go test $(GO_FLAGS) ./internal/... ./kvstore/... ./cmd/... ./client

test: test-source test-bazel test-pure-go test-properties test-simulation test-python lint

# These read the checkout, which Bazel's tests cannot see.
test-source: ucx
	go test $(GO_FLAGS) -count=1 ./tests/architecture ./tests/planted

# Without a version stamp, these are linked again only when their code changes.
planted: ucx
	go run -trimpath ./tests/planted "$(RDRAM_TEST_BUGGY_PROGRAMS)" -trimpath -buildvcs=false -tags ucx -ldflags '-w -r $(UCX_LIB)'

# CI keeps to one test for each core, because its machine may be busy and a starved node misses its deadlines.
test-bazel: bazel planted s3-server
	@tools/debian iproute2
	$(BAZEL_TEST) --config=race $(if $(CI),,--config=parallel) -- //... -//tests/chaos/...

# These repeat faults on clusters under load, and need the machine to themselves.
test-chaos: bazel planted
	@tools/debian iproute2
	$(BAZEL_TEST) --config=race //tests/chaos:all

# The tcp path must work in a program that has no cgo.
test-pure-go:
	CGO_ENABLED=0 go test -trimpath -count=1 ./internal/transport/tcp ./tests/tcp

# The race detector makes these ten times as slow, so under it they try fewer cases.
test-properties: ucx
	go test $(GO_FLAGS) -count=1 ./internal/store/memtable ./internal/nodeconn/lookup

# Without the race detector, which finds nothing where one task runs at a time, many more seeds fit.
SEEDS ?= 300
test-simulation: planted
	RDRAM_TEST_RUNS=$(SEEDS) go test $(GO_FLAGS) -count=1 -v -timeout 0 ./tests/simulation

installed-wheel: wheel
	rm -rf bin/python
	$(PYTHON_ENV)/bin/python -m pip install --quiet --no-index --root-user-action=ignore --target bin/python bin/wheel/*.whl

# These tests see only the installed wheel, which is the same for both versions of Python. The two runs go side by side.
test-python: installed-wheel rclone planted
	@tools/conda-env $(NEWEST_PYTHON_ENV) python/environment-newest.yml
	go build $(GO_FLAGS) -o bin/arraytool ./tests/arraytool
	$(call pytest,$(PYTHON_ENV)) $(ONLY_OLDEST) >bin/pytest-oldest.log 2>&1 & job=$$!; \
	  $(call pytest,$(NEWEST_PYTHON_ENV)) $(ON_BOTH) $(ONLY_NEWEST); newest=$$?; \
	  wait $$job; oldest=$$?; cat bin/pytest-oldest.log; exit $$((oldest | newest))

# These tests see only the archive.
test-dist: dist
	@tools/debian-unpack $(CACHE)/prometheus prometheus
	@tools/debian iproute2
	PATH="$(CACHE)/prometheus/usr/bin:$(PATH)" RDRAM_TEST_ARCHIVE="$$(echo "$(CURDIR)"/bin/dist/*.tar.gz)" go test $(GO_FLAGS) -count=1 ./tests/dist

SOAK_TIME ?= 20m
soak: build s3-server
	@tools/debian iproute2
	go build $(GO_FLAGS) -o bin/actor ./tests/actor
	CI=true RDRAM_TEST_SOAK=$(SOAK_TIME) RDRAM_TEST_RDRAM="$(CURDIR)/bin/rdram" RDRAM_TEST_ACTOR="$(CURDIR)/bin/actor" \
	  go test $(GO_FLAGS) -count=1 -v -timeout 0 -run Soak -artifacts -outputdir "$(CURDIR)/bin" ./tests/chaos

# Tests of `make test` again, on UCX 1.17, and on the oldest Python, Zarr and PyTorch that are supported.
test-oldest: bazel installed-wheel
	$(call pytest,$(PYTHON_ENV)) $(ON_BOTH)
	@tools/conda-env $(CACHE)/ucx-1.17 ucx=1.17
	UCX_HOME=$(CACHE)/ucx-1.17 $(BAZEL_TEST) //client:all //server:all //internal/transport/ucx/binding:all //third_party/ucx:all

test-outside: bazel
	cd tests/outside && $(BAZEL_TEST) //...

# The tests of the RDMA path on the provider sim, with four rails that delay and reorder, and one of which fails.
# UCX_SIM_* variables override these settings. CI runs only the tests that SIM_SHORT matches.
SIM = $(CACHE)/ucx-sim
SIM_SETTINGS = UCX_SIM_SEED=$(shell echo $$$$) UCX_SIM_DELAY=50us UCX_SIM_REORDER=y UCX_SIM_FAIL_DEVICE=2 UCX_SIM_FAIL_AFTER=200
SIM_SHORT = BlocksComeBack|Conformance$$|HistoriesAreLinearizable$$|NoServerCPU|AtMostThreeReads|EndedSession|OutsideTheSession|KilledAtAnyPoint|Outslept
SIM_SHORT := $(SIM_SHORT)|EveryNIC|FailingRail|GoneSilent|HasLanded|CommittedEarly|CancelledPutStores|PullThat|NoEvents|EmulatedReads|ShareAFew|TestsTheFabric

test-sim: bazel planted
	tools/ucx-sim $(CACHE) $(SIM) test
	UCX_HOME=$(SIM) $(BAZEL_TEST) --config=race --test_env=RDRAM_TEST_RDMA=sim0,sim1,sim2,sim3 \
	  $(addprefix --test_env=,$(SIM_SETTINGS) $(filter UCX_SIM_%,$(.VARIABLES))) $(if $(CI),--test_filter='$(SIM_SHORT)') \
	  //client:all //server:all //kvcache:all //tests:all $(if $(CI),,//tests/cluster:all //collective:all)

# These show what only verbs can. CI runs no more, since the processor there is emulated.
VERBS_ONLY = Conformance$$|RegisteredMemory|AtMostThreeReads|FewRoundTrips|IdleClient|Rkey|AsksAnyway|NoServerCPU|HistoriesAreLinearizable$$|Outslept
VERBS_ONLY := $(VERBS_ONLY)|KilledAtAnyPoint|LockLimit|ReplacedByTCP|TriedInOrder|ReplacedPrimary|RouteIsChosen|AlgorithmOnEveryPath|RankKilled
VERBS_ONLY := $(VERBS_ONLY)|EndedSession|EveryNIC|PortThatGoes|HasLanded|PullThat|ShareAFew|TestsTheFabric|SpansRegions

# The first run of the virtual machine also installs it, which Bazel's runs must find done.
test-rdma: bazel planted installed-wheel
	go test $(GO_FLAGS) -c -o bin/memory-test ./internal/base/memory
	RDRAM_TEST_NUMA=1 tools/rdma-vm $(CACHE) bin/memory-test -test.v -test.run NUMAMachine
	$(BAZEL_TEST) $(VERBOSE) --strategy=TestRunner=local --test_timeout=1200 --run_under='"$(CURDIR)/tools/rdma-vm" $(CACHE)' \
	  $(if $(CI),--test_filter='$(VERBS_ONLY)') //third_party/ucx:all //client:all //server:all //tests:all //tests/cluster:all //tests/device:all //collective:all
	tools/rdma-vm $(CACHE) tests/installed_rdma.sh bin/python $(PYTHON_ENV)/bin/python $(UCX_LIB)

# On a host with an NVIDIA GPU. `make test` runs the same on a pretend one.
test-cuda: build installed-wheel
	CI=true RDRAM_TEST_CUDA=real RDRAM_TEST_RDRAM="$(CURDIR)/bin/rdram" go test $(GO_FLAGS) -count=1 -v ./tests/device
	RDRAM_TEST_CUDA=real $(call pytest,$(PYTHON_ENV)) python/tests/test_tensors.py -k cuda

# The tests that `make test` repeats only a few times, with their full counts, and a value of 5 GiB.
REPEATING = //client:all //internal/store:all //tests:all //tests/cluster:all //tests/chaos:all
test-long: bazel planted
	@tools/debian iproute2
	RDRAM_TEST_LONG=1 $(BAZEL_TEST) --config=race --test_timeout=3600 --test_arg=-test.skip=FiveGiB -- $(REPEATING)
	$(BAZEL_TEST) --config=race --test_arg=-rapid.checks=20 //internal/store/memtable:all //internal/nodeconn/lookup:all
	RDRAM_TEST_LONG=1 $(BAZEL_TEST) $(VERBOSE) --test_filter=FiveGiB //tests:all

test-ucx-source: bazel
	third_party/ucx/test_source.sh $(CACHE)

FUZZ_TIME ?= 30s
fuzz: ucx
	git grep -o '^func Fuzz\w*' -- '*_test.go' | while IFS=' ' read -r file name; do \
	  go test $(GO_FLAGS) -run '^$$' -fuzz "^$$name$$" -fuzztime $(FUZZ_TIME) ./$${file%/*} || exit; done

# With BENCH, only the rows that match run, and replace their earlier results in bin/bench.jsonl. The docs then change only
# for the benchmarks that TABLES names, or for all that have results there with TABLES=all.
bench: build installed-wheel s3-server rclone
	@tools/conda-env $(MPI) openmpi=5
	OMPI_CC=cc $(MPI)/bin/mpicc -O2 -o bin/mpi-rank bench/compare/mpi/rank.c
	go test $(GO_FLAGS) -c -o bin/rank ./collective
	@tools/conda-env $(VALKEY) valkey-server=9.1
	@tools/conda-env $(VALKEY_CLIENT) python=3.11 redis-py hiredis
	@tools/debian-unpack $(CACHE)/memcached memcached
	@tools/debian iproute2
	$(if $(value BENCH),,rm -f bin/bench.jsonl)
	PYTHONPATH="$(CURDIR)/bin/python:$(VALKEY_CLIENT)/lib/python3.11/site-packages" \
	  PYTHONDONTWRITEBYTECODE=1 RDRAM_BENCH_ROWS="$(CURDIR)/bin/bench.jsonl" \
	  RDRAM_TEST_MPIRUN=$(MPI)/bin/mpirun RDRAM_TEST_MPI_RANK="$(CURDIR)/bin/mpi-rank" RDRAM_TEST_RANK="$(CURDIR)/bin/rank" $(GO_BENCH) ./bench/compare $(BENCH_FLAGS)
ifneq ($(if $(value BENCH),$(TABLES),all),)
	@tools/conda-env $(CACHE)/plots matplotlib-base
	PYTHONDONTWRITEBYTECODE=1 $(CACHE)/plots/bin/python -m bench.report bin/bench.jsonl docs $(or $(TABLES),all)
endif

bench-costs: build
	@tools/conda-env $(CACHE)/strace strace
	go build $(GO_FLAGS) -o bin/actor ./tests/actor
	RDRAM_TEST_ACTOR="$(CURDIR)/bin/actor" $(GO_BENCH) -benchtime 3s ./bench

# With -trimpath, go vet shares compiled packages with the builds. golangci-lint opens the files that cached results name,
# so it must not get those of another checkout. It therefore runs without -trimpath, and has a cache of its own.
lint-go: ucx env
	go vet $(GO_FLAGS) ./...
	CGO_ENABLED=0 go vet -trimpath ./...
	GOLANGCI_LINT_CACHE="$(CURDIR)/bin/lint-cache" $(ENV)/bin/golangci-lint run --allow-serial-runners

lint: lint-go bazel env python-env
	tools/generate $(ENV)/bin/protoc --check
	$(ENV)/bin/ruff check --no-cache .
	$(ENV)/bin/ruff format --no-cache --check python bench examples
	$(PYTHON_ENV)/bin/mypy --cache-dir $(CACHE)/mypy
	$(ENV)/bin/shellcheck $$(git grep -l '^#!/usr/bin/env bash')

generate: bazel env
	tools/generate $(ENV)/bin/protoc

bazel: ucx
	@tools/require c++
	@bazel/install $(CACHE) $(UCX_HOME)

env:
	@tools/conda-env $(ENV) environment.yml

python-env:
	@tools/conda-env $(PYTHON_ENV) python/environment.yml

rclone:
	@tools/conda-env $(RCLONE) rclone=1.73

s3-server:
	@tools/conda-env $(SEAWEED) seaweedfs=4.18

ucx:
	@tools/require go cc
	@$(if $(filter $(ENV),$(UCX_HOME)),HINT='or build on an installed UCX with UCX_HOME=/usr' tools/conda-env $(ENV) environment.yml,tools/require ucx=$(UCX_HOME))
