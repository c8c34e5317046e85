"""Runs examples/kv_cache.py as separate processes, which share the KV cache of a Hugging Face model through one node."""

import random
import re
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import remotedram

BLOCK_SIZE, BLOCKS = 64, 32
# The example reads each byte as a token. This prompt ends in the middle of a block.
PROMPT = random.Random(0).randbytes(BLOCKS * BLOCK_SIZE + 10)


@pytest.fixture(scope="module")
def example(checkout):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        # The order of a sum, and so its last bits, could otherwise depend on how many threads a process gets.
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("MKL_NUM_THREADS", "1")
        yield checkout / "examples/kv_cache.py"


@pytest.fixture(scope="module")
def logits_without_cache(example):
    """Passes the whole prompt through the example's model at once, with neither the store nor the example's prefill."""
    new_model = runpy.run_path(str(example))["new_model"]

    @torch.no_grad()
    def compute(prompt, seed=0):
        output = new_model(seed)(torch.tensor([list(prompt)]), use_cache=False)
        return output.logits[0, -1]

    return compute


@pytest.fixture(scope="module")
def prefill(example, tmp_path_factory):
    """Runs the example in a new process. All runs use the same node."""

    def run(prompt, seed=0):
        folder = tmp_path_factory.mktemp("prefill")
        (folder / "prompt").write_bytes(prompt)
        command = [sys.executable, example, node.address, folder / "prompt", f"--seed={seed}", "--logits", folder / "logits"]
        output = subprocess.check_output(command, text=True, timeout=600)
        reused = re.match(r"reused (\d+) blocks", output)
        assert reused, output
        return SimpleNamespace(reused=int(reused[1]), logits=torch.load(folder / "logits"))

    with remotedram.LocalNode("128MiB") as node:
        yield run


@pytest.fixture(scope="module")
def first_run(prefill):
    """Leaves the blocks of PROMPT in the store."""
    return prefill(PROMPT)


def test_the_first_process_computes_everything(first_run, logits_without_cache):
    assert first_run.reused == 0
    torch.testing.assert_close(first_run.logits, logits_without_cache(PROMPT))


def test_another_process_reuses_every_block_and_gets_the_same_logits(first_run, prefill, logits_without_cache):
    second_run = prefill(PROMPT)
    assert second_run.reused == BLOCKS
    assert torch.equal(second_run.logits, first_run.logits)
    torch.testing.assert_close(second_run.logits, logits_without_cache(PROMPT))


@pytest.mark.usefixtures("first_run")
def test_a_prompt_reuses_only_the_prefix_that_it_shares_and_stores_the_rest(prefill, logits_without_cache):
    """Only one token differs. The blocks after it have the same tokens as stored ones, but other keys and values."""
    shared_blocks = 20
    prompt = bytearray(PROMPT)
    prompt[shared_blocks * BLOCK_SIZE + 5] ^= 1
    expected = logits_without_cache(prompt)
    for reused in (shared_blocks, BLOCKS):
        result = prefill(prompt)
        assert result.reused == reused
        torch.testing.assert_close(result.logits, expected)


@pytest.mark.usefixtures("first_run")
def test_another_model_reuses_nothing(prefill, logits_without_cache):
    result = prefill(PROMPT, seed=1)
    assert result.reused == 0
    torch.testing.assert_close(result.logits, logits_without_cache(PROMPT, seed=1))
