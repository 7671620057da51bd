"""A scope beside the rest of PyTorch: compilers, tracers, transforms, subclasses and training."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import amdtune

x, w = torch.randn(4, 8), torch.randn(6, 8)


def outside_torch(x, w, bias):
    """As a raw kernel is: invisible to autograd and to tracers."""
    out = x.detach().numpy() @ w.detach().numpy().T
    return torch.from_numpy(out if bias is None else out + bias.detach().numpy())


@pytest.fixture
def raw(fakes, intercept):
    """A winner that is in place before the test's own calls."""
    fake = fakes.add(fn=outside_torch, supports=lambda x, *_: x.dtype == torch.float32)
    with amdtune.tuned(intercept=intercept):
        F.linear(x, w)
    fake.calls = 0
    return fake


@pytest.fixture
def compiler():
    """`compiler(function)` compiles it whole; `compiler.runs` counts runs of compiled code."""

    def backend(graph, _):
        def run(*args):
            compile_whole.runs += 1
            return graph(*args)

        compile_whole.graphs += 1
        return run

    def compile_whole(function):
        return torch.compile(function, backend=backend, fullgraph=True)

    torch.compiler.reset()
    compile_whole.runs = compile_whole.graphs = 0
    yield compile_whole
    torch.compiler.reset()


def layer(x):
    return amdtune.functional.silu_and_mul(F.linear(x, w))


def test_compiled_code_inside_a_scope_stays_compiled(raw, intercept, compiler):
    compiled = compiler(layer)
    for _ in range(2):
        with amdtune.tuned(intercept=intercept):
            torch.testing.assert_close(compiled(x), layer(x))
    torch.testing.assert_close(compiled(x), layer(x))
    assert compiler.runs == 3
    assert compiler.graphs <= 2


def test_scopes_inside_compiled_code_add_no_break(raw, intercept, compiler):
    decorated, module = amdtune.tuned(layer), amdtune.tuned(nn.Linear(3, 3), intercept=intercept)

    def function(x):
        with amdtune.tuned(backends=["stock"]), amdtune.tuned(intercept=intercept):
            return module(decorated(x)) + layer(x)

    with torch.no_grad():
        torch.testing.assert_close(compiler(function)(x), function(x))
        torch.testing.assert_close(compiler(module)(x[:, :3]), module(x[:, :3]))
    assert (compiler.graphs, compiler.runs) == (2, 2)


def test_a_graph_break_inside_a_scope(raw, intercept):
    def function(x):
        with amdtune.tuned(intercept=intercept):
            hidden = F.linear(x, w)
            torch._dynamo.graph_break()
            return F.gelu(hidden)

    torch.compiler.reset()
    with amdtune.tuned(intercept=intercept):
        torch.testing.assert_close(torch.compile(function, backend="aot_eager")(x), function(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("trace", ["export", "strict export", "jit", "make_fx"])
def test_tracers_record_stock(raw, intercept, trace):
    from torch.fx.experimental.proxy_tensor import make_fx

    module = amdtune.tuned(nn.Linear(8, 6, bias=False).requires_grad_(False), intercept=intercept)
    with amdtune.tuned(intercept=intercept):
        module(x)
        if "export" in trace:
            shapes = [{0: torch.export.Dim("rows")}]
            traced = torch.export.export(module, (x,), dynamic_shapes=shapes, strict="strict" in trace).module()
        else:
            traced = torch.jit.trace(module, x) if trace == "jit" else make_fx(module)(x)
    torch.testing.assert_close(traced(-x), F.linear(-x, module.weight))


def test_fake_tensor_mode_over_real_tensors_runs_no_winner(raw, intercept):
    from torch._subclasses import FakeTensor, FakeTensorMode

    with amdtune.tuned(intercept=intercept), FakeTensorMode(allow_non_fake_inputs=True):
        result = F.linear(x, w)
    assert isinstance(result, FakeTensor)
    assert raw.calls == 0


def test_a_transform_over_symbolic_sizes_runs_stock(raw, intercept):
    from torch.fx.experimental.proxy_tensor import make_fx

    batch = torch.stack([x, -x, x])
    with amdtune.tuned(intercept=intercept):
        traced = make_fx(lambda x, w: torch.vmap(F.linear, (0, 0))(x, w), tracing_mode="symbolic")(batch, -batch)
    torch.testing.assert_close(traced(-batch, batch), -batch @ batch.mT)


def test_function_transforms_and_forward_gradients(raw, intercept):
    def everything():
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, -x), w)).tangent
        batched = torch.vmap(F.linear, (0, None))(torch.stack([x, -x]), w)
        return (
            tangent,
            batched,
            torch.func.grad(lambda x: F.linear(x, w).square().sum())(x),
            torch.func.functionalize(layer)(x),
        )

    expected = everything()
    with amdtune.tuned(intercept=intercept):
        torch.testing.assert_close(everything(), expected)


@pytest.mark.filterwarnings("ignore:flex_attention")
def test_flex_attention(raw, intercept):
    q = torch.randn(1, 2, 16, 16)
    with amdtune.tuned(intercept=intercept):
        result = flex_attention(q, q, q, lambda score, b, h, i, j: score + 0 * (i - j))
    torch.testing.assert_close(result, F.scaled_dot_product_attention(q, q, q))


@pytest.mark.filterwarnings("ignore:.*(nested|Sparse)")
def test_subclasses_and_meta_sparse_and_nested_tensors_run_stock(raw, intercept):
    from torch.testing._internal.two_tensor import TwoTensor

    with amdtune.tuned(intercept=intercept):
        pair = F.linear(TwoTensor(x, -x), w)
        assert F.linear(x.to("meta"), w.to("meta")).is_meta
        sparse = F.linear(x.to_sparse_csr(), w)
        nested = F.linear(torch.nested.nested_tensor([x, x[:2]]), w)
    assert raw.calls == 0
    for result in (pair.a, -pair.b, sparse, nested[0]):
        torch.testing.assert_close(result, F.linear(x, w))


def test_a_subclass_keeps_its_type(raw, intercept):
    class Tagged(torch.Tensor):
        pass

    with amdtune.tuned(intercept=intercept):
        assert type(F.linear(x.as_subclass(Tagged), w)) is Tagged


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_call_that_needs_a_gradient_never_loses_it(raw, intercept, reentrant):
    def gradients():
        inputs = [tensor.clone().requires_grad_() for tensor in (x, w)]
        F.linear(*map(torch.Tensor.detach, inputs))
        out = F.linear(*inputs) if reentrant is None else checkpoint(F.linear, *inputs, use_reentrant=reentrant)
        out.square().sum().backward()
        return [tensor.grad for tensor in inputs]

    expected = gradients()
    with amdtune.tuned(intercept=intercept):
        torch.testing.assert_close(gradients(), expected)


@pytest.mark.filterwarnings("ignore:.*nested")
def test_transformer_layers_answer_as_stock_does_and_are_tuned_where_that_changes_nothing(fakes, intercept):
    fakes.add(), fakes.add("scaled_dot_product_attention")
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    tokens, padding = torch.randn(2, 5, 16), torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    nested = torch.nested.nested_tensor([tokens[0], tokens[1, :3]])

    def run(model=encoder):
        return model(tokens, src_key_padding_mask=padding), encoder.layers[0](nested).to_padded_tensor(0)

    with torch.no_grad():
        expected, plain = run(), encoder(tokens)
        decorated = amdtune.tuned(copy.deepcopy(encoder), intercept=intercept)
        for program in (partial(run, decorated), amdtune.tuned(run, intercept=intercept)):
            torch.testing.assert_close([program() for _ in range(14)], [expected] * 14)
        with amdtune.tuned(intercept=intercept):
            torch.testing.assert_close([run() for _ in range(14)], [expected] * 14)
        with amdtune.tuned() as scope:
            torch.testing.assert_close(encoder(tokens), plain)
    winners = {(row.op, row.shapes[1]) for row in scope.report().rows if row.backend == "fake"}
    assert winners >= {("linear", (48, 16)), ("scaled_dot_product_attention", (2, 2, 5, 8))}
    assert "_compiled_call_impl" not in vars(nn.TransformerEncoder)


def through_an_alias(operator, holder):
    """A caller of an operator, whose names are all those of the public functions."""
    layer_norm = scaled_dot_product_attention = operator
    holder.layer_norm = operator
    return [
        lambda *args: (layer_norm(*args), F.layer_norm)[0],
        lambda *args: (scaled_dot_product_attention(*args), F.scaled_dot_product_attention)[0],
        lambda *args: (holder.layer_norm(*args), F.layer_norm, F.scaled_dot_product_attention)[0],
    ]


@pytest.mark.parametrize(
    ("op", "operator", "args"),
    [
        ("layer_norm", torch.native_layer_norm, (torch.randn(8, 16), [16], None, None, 1e-5)),
        ("layer_norm", torch.ops.aten.native_layer_norm, (torch.randn(8, 16), [16], None, None, 1e-5)),
        (
            "scaled_dot_product_attention",
            torch._scaled_dot_product_flash_attention_for_cpu,
            torch.randn(3, 1, 2, 8, 16),
        ),
    ],
)
def test_a_caller_of_a_native_operator_gets_all_its_results_whatever_its_names(fakes, op, operator, args):
    fakes.add(op)
    for caller in through_an_alias(operator, nn.Module()):
        with torch.no_grad(), amdtune.tuned(intercept="dispatch"):
            results = [caller(*args), caller(*args)]
        torch.testing.assert_close(results, [operator(*args)] * 2)


def test_a_weight_of_a_subclass_can_be_unpacked_to_a_plain_tensor(fakes, intercept):
    class Packed(torch.Tensor):
        def __new__(cls, data, *, scale):
            return super().__new__(cls, data)

        def __init__(self, data, *, scale):
            self.scale = scale

    weight, rows = Packed(torch.randint(-8, 8, (8, 16), dtype=torch.int8), scale=0.5), torch.randn(4, 16)
    fakes.add()

    def layer():
        return F.linear(rows, torch.Tensor(weight.float() * weight.scale)), F.linear(rows, weight.float())

    with amdtune.tuned(intercept=intercept):
        results = layer()
    assert list(map(type, results)) == [torch.Tensor, Packed]
    torch.testing.assert_close(results, layer())


def test_training_reaches_the_same_loss_with_forward_and_backward_raced(fakes, device, however_small):
    ops = ["linear", "matmul", "conv2d", "conv_backward_input", "conv_backward_weight", "group_norm"]
    added = {op: fakes.add(op) for op in ops}
    block = [nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3, stride=2), nn.Flatten()]
    start = nn.Sequential(*block, nn.LayerNorm(72), nn.Linear(72, 4)).to(device)
    images, labels = torch.randn(16, 3, 10, 10, device=device), torch.randint(4, (16,), device=device)

    def train():
        model = copy.deepcopy(start)
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(15):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(model(images), labels))
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses)

    expected = train()
    with amdtune.tuned(intercept="dispatch", backends=["fake"]) as scope:
        losses = train()
    torch.testing.assert_close(losses, expected, rtol=1e-2, atol=1e-3)
    assert losses[-1] < losses[0] / 2
    assert {row.op for row in scope.report().rows if row.backend == "fake" and row.calls == 15} == set(added)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_through_our_group_norm_match_stock(monkeypatch, dtype):
    monkeypatch.setattr("amdtune.choice.beats_stock", lambda trial: trial.backend != "stock")
    norm, image = nn.GroupNorm(4, 32).to("cuda", dtype), torch.randn(2, 32, 64, 64, device="cuda", dtype=dtype) + 2

    def gradients():
        leaf = image.clone().requires_grad_()
        return torch.autograd.grad((norm(leaf) * image.flip(0)).sum(), [leaf, *norm.parameters()])

    expected = gradients()
    with amdtune.tuned(intercept="dispatch", backends=["triton"], ops=["group_norm"]) as scope:
        results = gradients()
    assert scope.report().rows[0].backend == "triton"
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(
            result, wanted, rtol=0, atol=(1e-4 if dtype == torch.float32 else 2e-2) * wanted.abs().max().item()
        )


@pytest.mark.gpu
def test_cuda_autocast_casts_norms_up_and_products_down(fakes, intercept):
    fakes.add(), fakes.add("group_norm")
    model, image = nn.Sequential(nn.Linear(8, 8), nn.GroupNorm(2, 4)).cuda(), torch.randn(2, 4, 8, device="cuda")
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        expected = model(image)
        with amdtune.tuned(intercept=intercept, backends=["fake"]) as scope:
            results = [model(image) for _ in range(2)]
    torch.testing.assert_close(results, [expected] * 2)
    assert {(r.op, r.dtype, r.backend) for r in scope.report().rows} == {
        ("linear", "bfloat16", "fake"),
        ("group_norm", "float32", "fake"),
    }


def test_replicas_on_threads_as_data_parallel_runs_them(raw, intercept, device):
    from concurrent.futures import ThreadPoolExecutor

    module = amdtune.tuned(nn.Linear(8, 6, bias=False).requires_grad_(False), intercept=intercept, on_miss="error")
    replicas = [module._replicate_for_data_parallel() for _ in range(3)]
    for factor, replica in enumerate(replicas):
        replica.weight, replica.bias = w * factor, None
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda replica: replica(x), replicas))
    torch.testing.assert_close(results, [F.linear(x, w * factor) for factor in range(3)])
    assert raw.calls == 3


@pytest.mark.parametrize("trains", [False, True])
def test_a_function_mode_leaves_an_operator_its_other_results(fakes, trains):
    fakes.add("group_norm")
    args = torch.randn(2, 4, 8, requires_grad=trains), None, None, 2, 4, 8, 2, 1e-5
    with amdtune.tuned():
        results = [torch.ops.aten.native_group_norm(*args) for _ in range(2)]
    torch.testing.assert_close(results, [torch.native_group_norm(*args)] * 2)
    assert results[1][0].requires_grad == trains


@pytest.mark.parametrize(("stride", "more", "dilation", "groups"), [(2, 1, 1, 1), (3, 0, 2, 2), (1, 1, 2, 1)])
@pytest.mark.parametrize("dims", [1, 2])
def test_a_transposed_convolutions_gradients_are_tuned(fakes, dims, stride, more, dilation, groups):
    operands = [torch.randn(*shape, *[n] * dims, requires_grad=True) for *shape, n in [(2, 4, 5), (4, 3, 3)]]
    operands.append(torch.randn(3 * groups, requires_grad=True))
    conv, ops = getattr(F, f"conv_transpose{dims}d"), [f"conv{dims}d", "conv_backward_weight"]

    def gradients():
        return torch.autograd.grad(conv(*operands, stride, 1, more, groups, dilation).sin().sum(), operands)

    for op in ops:
        fakes.add(op)
    with amdtune.tuned(intercept="dispatch", ops=ops) as scope:
        result = gradients()
    torch.testing.assert_close(result, gradients(), rtol=1e-4, atol=1e-4)
    assert {row.op for row in scope.report().rows if row.backend == "fake"} == (set(ops) if more < stride else set())
