"""`generate` of transformers, with each step compiled and replayed as one graph. The weights are random."""

import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import amdtune

TOKENS = 64
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
config = LlamaConfig(hidden_size=256, intermediate_size=512, num_hidden_layers=4, num_attention_heads=4)
model = LlamaForCausalLM(config).to(device).eval()
prompt = torch.randint(config.vocab_size, (1, 16), device=device)


def generate() -> tuple[list[int], float]:
    began = time.perf_counter()
    tokens = model.generate(prompt, max_new_tokens=TOKENS, min_new_tokens=TOKENS, do_sample=False)[0].tolist()
    return tokens, TOKENS / (time.perf_counter() - began)


generate()
expected, stock_rate = generate()

amdtune.tuned(model, compile=True, graph=True)
generate()  # the steps of the first request tune, compile, capture and race
tokens, tuned_rate = generate()
print(amdtune.report(model))
print(f"stock {stock_rate:.0f} tokens/s, tuned {tuned_rate:.0f} tokens/s, same tokens: {tokens == expected}")
