# Needs Go, gcc and g++, and micromamba, mamba or conda. The rest is installed into CACHE.
# UCX_HOME=/usr builds on an installed UCX instead of conda-forge's.

CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/remotedram
ENV = $(CACHE)/env-$(firstword $(shell cksum environment.yml))
PYTHON_ENV = $(CACHE)/python-$(firstword $(shell cksum python/environment.yml))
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
GO_FLAGS = -trimpath -tags ucx -ldflags '-r $(UCX_LIB) -X github.com/remotedram/remotedram/internal/version.stamp=$(word 2,$(shell tools/version))'

# CI runs every test again, whatever is cached.
BAZEL_TEST = "$(CURDIR)/bin/bazel" test --define=use_system_ucx=true $(if $(CI),--nocache_test_results --noshow_progress)
VERBOSE = --test_output=streamed --test_arg=-test.v --nocache_test_results

.NOTPARALLEL:
.PHONY: build demo install wheel test test-bazel test-python test-oldest-ucx test-outside test-rdma test-long test-ucx-source
.PHONY: fuzz bench lint generate bazel env python-env ucx

# Go alone builds this, so trying the product takes no Bazel.
build: ucx
	go build $(GO_FLAGS) -o bin/rdram ./cmd/rdram

demo: build
	bin/rdram demo

install: ucx
	tools/install "$(DESTDIR)$(patsubst ~%,$(HOME)%,$(PREFIX))" $(UCX_LIB) $(if $(filter $(ENV),$(UCX_HOME)),bundle,link)

wheel: python-env
	rm -rf bin/wheel
	$(PYTHON_ENV)/bin/python -m pip wheel --quiet --no-index --no-deps --wheel-dir bin/wheel .

test: test-bazel test-python test-oldest-ucx test-outside lint

test-bazel: bazel
	@tools/debian iproute2
	$(BAZEL_TEST) --config=race //...

# These tests see only the installed wheel.
test-python: wheel
	rm -rf bin/python
	$(PYTHON_ENV)/bin/python -m pip install --quiet --no-index --root-user-action=ignore --target bin/python bin/wheel/*.whl
	go build $(GO_FLAGS) -o bin/arraytool ./tests/arraytool
	PYTHONPATH="$(CURDIR)/bin/python" PYTHONDONTWRITEBYTECODE=1 $(PYTHON_ENV)/bin/python -m pytest $(PYTEST_FLAGS)

test-oldest-ucx: bazel
	@tools/conda-env $(CACHE)/ucx-1.17 ucx=1.17
	UCX_HOME=$(CACHE)/ucx-1.17 $(BAZEL_TEST) //client:all //server:all //internal/ucx:all //third_party/ucx:all

test-outside: bazel
	cd tests/outside && $(BAZEL_TEST) //...

test-rdma: bazel
	tools/rdma-vm $(CACHE) true
	$(BAZEL_TEST) $(VERBOSE) --strategy=TestRunner=local --test_timeout=1200 --run_under='"$(CURDIR)/tools/rdma-vm" $(CACHE)' \
	  //third_party/ucx:all //client:all //server:all //tests:all //tests/cluster:all
	$(MAKE) install PREFIX=bin/installed DESTDIR=
	tools/rdma-vm $(CACHE) tests/installed_rdma.sh bin/installed

test-long: bazel
	$(BAZEL_TEST) $(VERBOSE) --test_env=RDRAM_TEST_LONG=1 --test_filter=FiveGiB //tests:all

test-ucx-source: bazel
	third_party/ucx/test_source.sh $(CACHE)

FUZZ_TIME ?= 30s
fuzz: ucx
	git grep -o '^func Fuzz\w*' -- '*_test.go' | while IFS=' ' read -r file name; do \
	  go test $(GO_FLAGS) -run '^$$' -fuzz "^$$name$$" -fuzztime $(FUZZ_TIME) ./$${file%/*} || exit; done

BENCH ?= .
bench: bazel
	@tools/conda-env $(CACHE)/strace strace
	$(BAZEL_TEST) $(VERBOSE) --config=release --strategy=TestRunner=local --test_env=PATH=$(CACHE)/strace/bin:/usr/bin:/bin \
	  --test_env=RDRAM_TEST_LONG --test_timeout=3600 --test_arg=-test.bench=$(BENCH) --test_arg=-test.benchtime=3s //bench:all

lint: bazel env python-env
	tools/generate $(ENV)/bin/protoc --check
	go vet $(GO_FLAGS) ./...
	CGO_ENABLED=0 go vet ./...
	$(ENV)/bin/golangci-lint run
	$(ENV)/bin/ruff check --no-cache .
	$(ENV)/bin/ruff format --no-cache --check python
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

ucx:
	@tools/require go cc
	@$(if $(filter $(ENV),$(UCX_HOME)),HINT='or build on an installed UCX with UCX_HOME=/usr' tools/conda-env $(ENV) environment.yml,tools/require ucx=$(UCX_HOME))
