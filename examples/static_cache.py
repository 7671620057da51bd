"""Token-by-token decoding with a static cache, each step replayed as one graph. Needs transformers."""

import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

import amdtune

TOKENS = 96
device = "cuda" if torch.cuda.is_available() else "cpu"
config = LlamaConfig(
    hidden_size=256, intermediate_size=512, num_hidden_layers=4, num_attention_heads=4, vocab_size=1000
)
torch.manual_seed(0)
model = LlamaForCausalLM(config).to(device).eval()
cache = StaticCache(config, max_cache_len=TOKENS)  # a cache that grows would change the graph at every step


def step(token, position):
    """All that changes between steps is in tensors. A Python number would be part of the graph."""
    logits = model(token, position_ids=position[None], cache_position=position, past_key_values=cache).logits
    return logits[:, -1:].argmax(-1)


@torch.inference_mode()
def decode(step):
    cache.reset()
    tokens, positions = [torch.ones(1, 1, dtype=torch.long, device=device)], torch.arange(TOKENS, device=device)
    began = time.perf_counter()
    for position in positions.split(1):
        tokens.append(step(tokens[-1], position))
    return torch.cat(tokens, 1)[0].tolist(), TOKENS / (time.perf_counter() - began)


tuned_step = amdtune.tuned(step, graph=True)
decode(step)
decode(tuned_step)  # the first steps tune, capture and race
(expected, stock_rate), (tokens, tuned_rate) = decode(step), decode(tuned_step)
print(amdtune.report(tuned_step))
print(f"stock {stock_rate:.0f} tokens/s, tuned {tuned_rate:.0f} tokens/s, same tokens: {tokens == expected}")
