"""Tune a pretrained language model with one line. Needs transformers, and downloads the model."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import amdtune

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name).to(device, dtype)
prompt = tokenizer("The fastest way to multiply two matrices is", return_tensors="pt").to(device)


def complete() -> str:
    tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(tokens[0])


print("stock:", repr(complete()))
amdtune.tuned(model)  # changes the model in place, and returns it
print("tuned:", repr(complete()))
print(amdtune.report(model))
