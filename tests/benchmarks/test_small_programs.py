"""Programs whose time is all on the host."""

import copy
from functools import partial

import pytest
import torch

import amdtune
from examples import block_sparse

TABLE = "other programs"


def test_tiny_llama_on_the_cpu(versus, figures):
    import transformers

    config = transformers.LlamaConfig(
        hidden_size=64, intermediate_size=128, num_hidden_layers=8, num_attention_heads=4, vocab_size=256
    )
    stock = transformers.LlamaForCausalLM(config).eval()
    tuned, tokens = amdtune.tuned(copy.copy(stock)), torch.randint(256, (1, 1))
    with torch.inference_mode():
        for _ in range(20):
            tuned(tokens)
        ours, theirs = versus(partial(tuned, tokens), partial(stock, tokens), rounds=301)
    figures(TABLE, "tiny Llama, CPU, decorator", stock_ms=theirs * 1e3, speed_up=theirs / ours)
    print(*amdtune.report(tuned).whole_calls)


def hundred_calls(function, *args):
    for _ in range(100):
        function(*args)


@pytest.mark.gpu
def test_block_sparse(device, versus, figures):
    args, tuned = block_sparse.operands(device), amdtune.tuned(block_sparse.multiply, graph=True)

    with torch.inference_mode():
        runs = (partial(hundred_calls, function, *args) for function in (tuned, block_sparse.multiply))
        ours, theirs = versus(*runs)
    figures(TABLE, "block-sparse, graph=True", stock_ms=theirs * 10, speed_up=theirs / ours)
    print(amdtune.report(tuned))


@pytest.mark.gpu
@torch.inference_mode()
def test_block_sparse_as_a_bare_graph(device, versus, figures):
    """The most that replay can give."""
    stock, graph = partial(block_sparse.multiply, *block_sparse.operands(device)), torch.cuda.CUDAGraph()
    stock()
    with torch.cuda.graph(graph):
        stock()
    bare, theirs = versus(partial(hundred_calls, graph.replay), partial(hundred_calls, stock))
    figures(TABLE, "block-sparse, bare graph", stock_ms=theirs * 10, speed_up=theirs / bare)
