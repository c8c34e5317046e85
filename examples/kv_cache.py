"""Prefills a prompt with a Hugging Face model, and shares the prompt's KV cache with other processes.

rdram serve --mode cache &
python kv_cache.py 127.0.0.1:7400 prompt.txt    # computes the prompt's blocks and stores them
python kv_cache.py 127.0.0.1:7400 prompt.txt    # loads them, and gets the same logits

It needs PyTorch and transformers. It downloads nothing: the model has seeded weights, and each byte is a token.
"""

import argparse
import hashlib
from pathlib import Path

import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

import remotedram
from remotedram.kvcache import BlockCache

BLOCK_SIZE = 64  # in tokens


def new_model(seed: int) -> LlamaForCausalLM:
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
        max_position_embeddings=32768,
    )
    return LlamaForCausalLM(config).eval()


def block_hashes(tokens: torch.Tensor) -> list[bytes]:
    """Returns a hash for each whole block. It covers the earlier blocks too, because a token's keys and values depend on them."""
    hashes = []
    previous = b""
    for end in range(BLOCK_SIZE, len(tokens) + 1, BLOCK_SIZE):
        block = tokens[end - BLOCK_SIZE : end].numpy().tobytes()
        previous = hashlib.sha256(previous + block).digest()
        hashes.append(previous)
    return hashes


def split_into_blocks(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Takes the K and the V of each layer, shaped [tokens, heads, head size], and returns each block's views of them."""
    parts = [torch.split(tensor, BLOCK_SIZE) for tensor in tensors]
    return [list(block) for block in zip(*parts, strict=True)]


def load_blocks(cache: BlockCache, hashes: list[bytes], model: LlamaForCausalLM) -> DynamicCache:
    """Returns the model's state after as many leading blocks as the store has."""
    config = model.config
    past = DynamicCache(config=config)
    matched = cache.match(hashes)
    if matched == 0:
        return past

    shape = (matched * BLOCK_SIZE, config.num_key_value_heads, config.head_dim)
    tensors = [torch.empty(shape, dtype=model.dtype, device=model.device) for _ in range(2 * config.num_hidden_layers)]
    # A block may have been evicted since the match, so only this count says what arrived.
    loaded = cache.load(hashes[:matched], split_into_blocks(tensors))

    # transformers wants [batch, heads, tokens, head size]. It gets views, since DynamicCache.update would copy them.
    views = [tensor[: loaded * BLOCK_SIZE].transpose(0, 1).unsqueeze(0) for tensor in tensors]
    for layer, keys, values in zip(past.layers, views[0::2], views[1::2], strict=True):
        layer.lazy_initialization(keys, values)
        layer.keys = keys
        layer.values = values
    return past


def store_blocks(cache: BlockCache, hashes: list[bytes], past: DynamicCache, first: int) -> None:
    """Stores the blocks from number `first` on."""
    tensors = []
    for layer in past.layers:
        for tensor in (layer.keys, layer.values):
            new_tokens = tensor[0, :, first * BLOCK_SIZE :]
            # transformers keeps each head's tokens together, so it takes one copy to make each block contiguous.
            tensors.append(new_tokens.transpose(0, 1).contiguous())
    cache.store(hashes[first:], split_into_blocks(tensors), after=hashes[:first])


@torch.no_grad()
def prefill(model: LlamaForCausalLM, cache: BlockCache, tokens: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Returns the logits of the next token, and the number of blocks that came from the store."""
    # The store has no logits, so the last token must always go through the model.
    hashes = block_hashes(tokens[:-1])
    past = load_blocks(cache, hashes, model)
    reused = past.get_seq_length() // BLOCK_SIZE

    batch = tokens.unsqueeze(0).to(model.device)
    end_of_blocks = len(hashes) * BLOCK_SIZE
    if reused < len(hashes):
        model(batch[:, reused * BLOCK_SIZE : end_of_blocks], past_key_values=past, logits_to_keep=1)
        store_blocks(cache, hashes, past, first=reused)
    output = model(batch[:, end_of_blocks:], past_key_values=past, logits_to_keep=1)
    return output.logits[0, -1], reused


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("address", help="a node of the store, as HOST:PORT")
    parser.add_argument("prompt", type=Path, help="a file with the prompt")
    parser.add_argument("--device", default="cpu", help="where the model runs, such as cuda")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the model's weights")
    parser.add_argument("--logits", type=Path, help="a file to save the next token's logits in")
    arguments = parser.parse_args()

    tokens = torch.tensor(list(arguments.prompt.read_bytes()))
    if len(tokens) == 0:
        parser.error(f"{arguments.prompt} is empty")
    model = new_model(arguments.seed).to(arguments.device)
    # Other weights give other keys and values for the same tokens, so the name must identify the weights.
    name = f"example-llama-{arguments.seed}"
    with (
        remotedram.Client(arguments.address) as client,
        # A node that does not answer within the timeout is a miss. A server would keep the default of one second.
        BlockCache(client, "kv/", model=name, dtype=model.dtype, block_size=BLOCK_SIZE, timeout=60) as cache,
    ):
        logits, reused = prefill(model, cache, tokens)

    print(f"reused {reused} blocks, or {reused * BLOCK_SIZE} of {len(tokens)} tokens")
    print(f"the next token is {logits.argmax()}, with logit {logits.max():.6f}")
    if arguments.logits:
        torch.save(logits.cpu(), arguments.logits)


if __name__ == "__main__":
    main()
