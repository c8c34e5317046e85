"""Trains a small model in one process, while three workers follow its weights.

python rollouts.py [ADDRESS]

Without an address it starts a node of its own. It needs PyTorch.
"""

import multiprocessing
import sys
from contextlib import ExitStack

import torch

import remotedram
from remotedram import weights

NAME, WORKERS, VERSIONS, STEPS_PER_VERSION = "rollouts/policy", 3, 10, 50


def new_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))


def error_of(model: torch.nn.Module) -> torch.Tensor:
    """Says how far the model is from a sine."""
    x = torch.linspace(-3, 3, 256).unsqueeze(1)
    return torch.nn.functional.mse_loss(model(x), x.sin())


def train(client: remotedram.Client) -> None:
    model = new_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for number in range(1, VERSIONS + 1):
        for _ in range(STEPS_PER_VERSION):
            optimizer.zero_grad()
            error_of(model).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
        version = weights.publish(client, NAME, model.state_dict(), metadata={"last": str(number == VERSIONS)})
        print(f"trainer: version {version} has error {error_of(model):.5f}\n", end="", flush=True)


def follow(client: remotedram.Client, worker: int) -> None:
    """Loads the latest weights whenever there are newer ones. A slow worker skips versions, and never gets a mix of two."""
    model, version, is_last = new_model(), 0, False
    while not is_last:
        weights.wait(client, NAME, after=version, timeout=120)
        loaded = weights.load(client, NAME, into=model.state_dict())
        version, is_last = loaded.version, loaded.metadata["last"] == "True"
        print(f"worker {worker}: version {version} has error {error_of(model):.5f}\n", end="", flush=True)


def main() -> None:
    torch.set_num_threads(1)
    with ExitStack() as stack:
        address = sys.argv[1] if len(sys.argv) > 1 else stack.enter_context(remotedram.LocalNode("64MiB")).address
        client = stack.enter_context(remotedram.Client(address))
        client.delete(NAME)  # what an earlier run has published
        workers = [multiprocessing.get_context("fork").Process(target=follow, args=(client, number)) for number in range(WORKERS)]
        for worker in workers:
            worker.start()
        train(client)
        for worker in workers:
            worker.join()
    sys.exit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main()
