"""A stand-in for aiter's compiled functions: not aiter, but the rules of its C++, as assertions around torch's ops.

Where the real code would read the wrong memory, abort or return nonsense, this fails an assertion. Parameters have
upstream's names, so a call can first be bound to a real release's signature.
"""

import math

import torch
import torch.nn.functional as F

HALVES = torch.float16, torch.bfloat16


def dense(*tensors, dtypes=(*HALVES, torch.float32)):
    """Kernels read no strides, and load 16 bytes at a time."""
    assert all(tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in tensors)
    assert len({tensor.dtype for tensor in tensors}) == 1
    assert tensors[0].dtype in dtypes


def _get_semaphore_workspace_keyed():
    """Marks a release whose streams have their own counters."""


def rms_norm_opus():
    """Marks a release with the rewritten RMS norm."""


def gemm_a16w16_asm(A, B, out, bias=None, splitK=None):
    dense(A, B, out, *[bias] * (bias is not None), dtypes=[torch.bfloat16])
    (m, k), n = A.shape, len(B)
    assert k % 64 == n % 64 == 0
    assert splitK is None, "with 1, a kernel that splits K gets no counters"
    assert math.ceil(m / 32) * (n // 64) <= 1024
    assert out.shape == (m, n)
    if torch.cuda.is_current_stream_capturing():
        assert "_get_captured_semaphore_workspace" in globals(), "a replay could spin on a stale counter"
    return out.copy_(F.linear(A.float(), B.float(), None if bias is None else bias.float()))


def _skinny(weight, x, out, rows):
    dense(weight, x, out, dtypes=HALVES)
    assert x.shape == (rows, weight.shape[1])
    assert x.shape[1] % 8 == 0
    assert out.shape == (rows, len(weight))
    out.copy_(x.float() @ weight.float().t())


def wvSpltK(in_a, in_b, out_c, N_in, CuCount):
    assert N_in <= 4 < CuCount
    assert len(in_a) >= 7, "its last tile would start before the weight"
    _skinny(in_a, in_b, out_c, N_in)


def wv_splitk_small_fp16_bf16(in_a, in_b, out_c, N_in, CuCount):
    assert N_in <= 16 < CuCount
    _skinny(in_a, in_b, out_c, N_in)


def LLMM1(in_a, in_b, out_c, rows_per_block):
    assert rows_per_block in (2, 4, 8, 16)
    assert len(in_a) % rows_per_block == 0
    waves, beyond_the_input = divmod(in_a.shape[1], 512)
    assert not beyond_the_input
    assert waves in (1, 2, 4, 8, 16), "its shuffles would not sum all waves"
    _skinny(in_a, in_b, out_c, 1)


def batched_gemm_bf16_CK(XQ, WQ, bias=None, dtype=torch.bfloat16):
    dense(XQ, WQ, dtypes=[torch.bfloat16])
    if XQ.shape[1] < 64 and math.ceil(XQ.shape[2] / 64) <= 8:
        raise RuntimeError("This GEMM is not supported!")
    return torch.bmm(XQ.float(), WQ.float().mT).bfloat16().view(dtype)  # the real one ignores the bias too


def gemm_a8w8_CK(XQ, WQ, x_scale, w_scale, bias=None, dtype=torch.bfloat16):
    dense(XQ, WQ, dtypes=[torch.float8_e4m3fn])
    dense(x_scale, w_scale, dtypes=[torch.float32])
    assert (x_scale.numel(), w_scale.numel()) == (len(XQ), len(WQ))
    assert bias is None or bias.dtype == dtype
    product = XQ.float() @ WQ.float().t() * x_scale.view(-1, 1) * w_scale.view(1, -1)
    return (product if bias is None else product + bias).to(dtype)


def gemm_a8w8_blockscale_ck(XQ, WQ, x_scale, w_scale, Out):
    dense(x_scale, w_scale, dtypes=[torch.float32])
    dense(Out, dtypes=HALVES)
    (m, k), n = XQ.shape, len(WQ)
    assert (XQ.stride(1), WQ.stride(1), x_scale.shape, w_scale.shape) == (1, 1, (m, k // 128), (n // 128, k // 128))
    weight = WQ.float() * w_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return Out.copy_(XQ.float() * x_scale.repeat_interleave(128, 1) @ weight.t())


def attend(q, k, v, scale, causal):
    """Tensors are [batch, length, heads, head], and a causal mask is aligned at the bottom right."""
    assert q.dtype == k.dtype == v.dtype in HALVES
    assert all(tensor.stride(-1) == 1 and tensor.shape[-1] % 8 == 0 and tensor.shape[-1] <= 256 for tensor in (q, k, v))
    assert len(q) == len(k)
    assert q.shape[2] % k.shape[2] == 0
    mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1]) if causal else None
    heads = (tensor.transpose(1, 2).float() for tensor in (q, k, v))
    out = F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).to(q.dtype).contiguous()


def mha_fwd(
    q, k, v, dropout_p, softmax_scale, is_causal, window_size_left, window_size_right, return_softmax_lse, out=None
):
    assert (dropout_p, window_size_left, window_size_right, return_softmax_lse, out) == (0, -1, -1, False, None)
    return attend(q, k, v, softmax_scale, is_causal), None, None, None


def fmha_v3_fwd(q, k, v, dropout_p, softmax_scale, is_causal, window_size_left, window_size_right, how_v3_bf16_cvt):
    assert (q.dtype, q.shape[-1], dropout_p, window_size_left, window_size_right) == (torch.bfloat16, 128, 0, -1, -1)
    assert how_v3_bf16_cvt in (0, 1, 2)
    return attend(q, k, v, softmax_scale, is_causal), None, None, None


def rms_norm(input, weight, epsilon):
    dense(input, weight, dtypes=HALVES)
    assert input.ndim == 2
    return F.rms_norm(input.float(), weight.shape, weight.float(), epsilon).to(input.dtype)


def layernorm2d_fwd(input, weight, bias, epsilon=1e-5):
    dense(input, weight, bias, dtypes=HALVES)
    assert input.ndim == 2
    return F.layer_norm(input, weight.shape, weight, bias, epsilon)


def _groupnorm_ws_slots(input, num_groups):
    return 2 * len(input) * num_groups


def _groupnorm_run(y, workspace, input, num_groups, weight, bias, eps):
    dense(y, input, weight, bias)
    assert workspace.dtype == torch.float32
    assert workspace.numel() >= _groupnorm_ws_slots(input, num_groups)
    assert input[0, 0].numel() % 4 == 0
    x = input.float().view(len(input), num_groups, -1)
    mean, channels = x.mean(2, keepdim=True), (-1, *[1] * (input.ndim - 2))
    normal = (x - mean) * (x.square().mean(2, keepdim=True) - mean * mean + eps).rsqrt()
    y.copy_(normal.view(input.shape) * weight.view(channels) + bias.view(channels))


def _gated(activation):
    def gated(out, input):
        dense(out, input)
        assert out.shape[-1] % 8 == 0
        first, second = input.float().chunk(2, -1)
        out.copy_(activation(first) * second)

    return gated


silu_and_mul = _gated(F.silu)
gelu_and_mul = _gated(F.gelu)
gelu_tanh_and_mul = _gated(lambda x: F.gelu(x, approximate="tanh"))


def gelu_fast(out, input):
    dense(out, input, dtypes=HALVES)
    out.copy_(F.gelu(input, approximate="tanh"))
