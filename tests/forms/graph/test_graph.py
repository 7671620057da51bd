"""Graph replay. The whole-call timer is replaced, so that a graph wins whenever there can be one."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amdtune
from amdtune.forms.graph import form as graphs
from amdtune.forms.graph.state import State
from amdtune.tuning import timing

SETTLE = 14


@pytest.fixture(autouse=True)
def graphs_win(monkeypatch, fakes):
    def time_whole_call(run):
        return run(), 0.1 if isinstance(run.func.__self__, graphs.Graph) else 1.0

    monkeypatch.setattr(timing, "time_whole_call", time_whole_call)
    with torch.no_grad():
        yield


def graphed(target, **policy):
    return amdtune.tuned(target, graph=True, backends=["fake"] if policy.pop("fake", 0) else ["torch"], **policy)


def verdict(decorated):
    return amdtune.report(decorated).whole_calls[0]


def randn(*shape):
    return torch.randn(shape, device="cuda")


def test_a_with_block_cannot_replay():
    with pytest.raises(ValueError, match="decorator"), amdtune.tuned(graph=True):
        pass


def test_on_a_cpu_the_call_runs_eagerly_and_says_why():
    model, x = graphed(nn.Linear(4, 4)), torch.randn(2, 4)
    for _ in range(3):
        assert torch.equal(model(x), F.linear(x, model.weight, model.bias))
    assert "no graph: the call runs on the CPU" in str(amdtune.report(model))


CHANGES = {
    "a parameter is replaced": lambda model: setattr(model[0], "weight", nn.Parameter(model[0].weight.clone())),
    "a one-element buffer is replaced by its equal": lambda model: setattr(model, "gain", model.gain.clone()),
    "a submodule is replaced": lambda model: model.__setitem__(1, nn.Identity()),
    "a submodule is switched to training": lambda model: model[1].train(),
    "an attribute changes": lambda model: setattr(model[1], "p", 0.25),
    "a hook is added": lambda model: model[0].register_forward_hook(lambda *_: None),
}


def small_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)).eval()
    model.register_buffer("gain", torch.ones(1))
    return model


@pytest.mark.parametrize("change", CHANGES)
def test_state_guard_notices(change):
    model = small_model()

    def function(x):
        return model(x)

    unchanged = State(function, []).guard(State(function, []))
    assert unchanged()
    CHANGES[change](model)
    assert not unchanged()


def test_state_guard_ignores_a_counter_and_refuses_a_growing_cache():
    calls, cache = 0, [torch.ones(1)]

    def function(grow):
        nonlocal calls
        calls += 1
        cache.extend([torch.ones(1)] * grow)

    before = State(function, [])
    function(False)
    after = State(function, [])
    assert before.change_that_replay_would_lose(after) is None
    unchanged = after.guard(before)
    function(False)
    assert unchanged()
    function(True)
    assert "growing" in after.change_that_replay_would_lose(State(function, []))


@pytest.mark.gpu
def test_replays_with_nested_arguments_and_results_that_are_the_callers():
    weight, runs = randn(8, 8), []

    @amdtune.tuned(graph=True, backends=["torch"])
    def function(batch, scale):
        runs.append(1)
        return {"sum": F.linear(batch["x"][0], weight) * scale + batch["y"], "input": batch["y"], "n": 3}

    batches = [{"x": [randn(4, 8)], "y": randn(4, 8)} for _ in range(30)]
    results = [function(batch, 2.0) for batch in batches]
    assert verdict(function).form == "graph"
    assert len(runs) < 12
    for batch, result in zip(batches, results, strict=True):
        torch.testing.assert_close(result["sum"], F.linear(batch["x"][0], weight) * 2 + batch["y"])
        assert result["input"] is batch["y"]
        assert result["n"] == 3
    torch.testing.assert_close(function(batch, 3.0)["sum"], F.linear(batch["x"][0], weight) * 3 + batch["y"])


@pytest.mark.gpu
@pytest.mark.parametrize("same_tensor", [True, False])
def test_in_place_updates_happen_once_a_call(same_tensor, intercept):
    counter = torch.zeros(4, device="cuda")

    @amdtune.tuned(graph=True, intercept=intercept)
    def function(x):
        counter.add_(1)
        return x.add_(1)[1:]

    tensors = [torch.zeros(4, device="cuda") for _ in range(1 if same_tensor else 30)]
    for call in range(30):
        tensor = tensors[call % len(tensors)]
        assert function(tensor).data_ptr() == tensor[1:].data_ptr()
    assert verdict(function).form == "graph"
    assert counter.tolist() == [30] * 4
    assert torch.stack(tensors).sum(0).tolist() == [30] * 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    "change",
    [
        *CHANGES.values(),
        lambda model: model[0].weight.mul_(2),
        lambda model: setattr(model[0].weight, "data", randn(4, 4)),
        lambda model: model.cpu().cuda()[0].weight.add_(1),
        lambda model: model.train(),
    ],
)
def test_no_change_to_the_model_gives_a_stale_answer(change):
    model, x = graphed(small_model().cuda()), randn(64, 4)
    for _ in range(SETTLE):
        model(x)
    assert verdict(model).form == "graph"
    old_weight = model[0].weight  # an optimizer would keep it alive like this
    change(model)
    model[0].weight.add_(1)
    for _ in range(4):
        torch.manual_seed(1)
        result = model(x)
        torch.manual_seed(1)
        torch.testing.assert_close(result, model[1](model[0](x)))
    del old_weight


@pytest.mark.gpu
def test_a_settled_graph_notices_how_it_is_called():
    runs, x = [], randn(8, 8)
    function = graphed(lambda a, b: runs.append(1) or a @ b)
    for _ in range(SETTLE):
        function(x, x.T)
    before = len(runs)
    for a, b in [(x, x.T), (x.T, x), (x, x), (x, randn(8, 8).T)]:
        torch.testing.assert_close(function(a, b), a @ b)
    assert len(runs) == before + 3
    with torch.autocast("cuda", torch.bfloat16):
        assert function(x, x.T).dtype == torch.bfloat16
    amdtune.disable()
    function(x, x.T)
    assert len(runs) == before + 5


@pytest.mark.gpu
def test_random_ops_stay_random():
    function, x = graphed(lambda x: x + torch.rand_like(x)), randn(8)
    results = {tuple(function(x).tolist()) for _ in range(30)}
    assert verdict(function).form == "graph"
    assert len(results) == 30


HAZARDS = {
    "item": lambda x: x * x.sum().item(),
    "branch": lambda x: x if x.sum() > -1e9 else -x,
    "tolist": lambda x: x * len(x.tolist()),
    "mask": lambda x: x + x[x > 0].sum(),
    "synchronize": lambda x: torch.cuda.synchronize() or x,
    "host data": lambda x: x + torch.tensor([1.0], device="cuda"),
    "list index": lambda x: x[[1, 0, 2, 3]],
    "cpu work": lambda x: x.cpu().exp().cuda(),
}


@pytest.mark.gpu
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("hazard", HAZARDS)
def test_a_call_that_cannot_be_captured_runs_once_and_eagerly(hazard, inference):
    counter, runs = torch.zeros(1, device="cuda"), []

    @amdtune.tuned(graph=True)
    def function(x):
        runs.append(1)
        counter.add_(1)
        return HAZARDS[hazard](x + 1) * 2

    tensors = [randn(4) for _ in range(SETTLE)]
    with torch.inference_mode() if inference else torch.no_grad():
        for x in tensors:
            torch.testing.assert_close(function(x), HAZARDS[hazard](x + 1) * 2)
    assert len(runs) == counter.item() == SETTLE
    assert verdict(function).form == "stock"
    assert "no graph: it" in str(verdict(function))


@pytest.mark.gpu
def test_a_ruined_capture_leaves_the_process_healthy():
    """The error check inside `linalg.cholesky` waits for the GPU where no mode can see it."""
    counter, matrix = torch.zeros(1, device="cuda"), torch.eye(4, device="cuda") * 4

    @amdtune.tuned(graph=True)
    def function(x):
        counter.add_(1)
        return torch.linalg.cholesky(x)

    for _ in range(SETTLE):
        torch.testing.assert_close(function(matrix), matrix / 2)
    assert counter.item() == SETTLE
    assert "no graph" in str(verdict(function))
    test_random_ops_stay_random()


@pytest.mark.gpu
def test_gradients_are_never_lost():
    model, x = graphed(nn.Linear(4, 4).cuda()), randn(2, 4)
    with torch.enable_grad():
        for _ in range(SETTLE):
            model(x).sum().backward()
    assert model.bias.grad.tolist() == [2 * SETTLE] * 4
    assert "needs gradients" in str(verdict(model))


@pytest.mark.gpu
def test_a_growing_cache_and_hugging_face_outputs():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
    model, prompt = transformers.LlamaForCausalLM(config).cuda().eval(), torch.randint(100, (1, 5), device="cuda")
    options = {"max_new_tokens": 30, "min_new_tokens": 30, "do_sample": False}
    tokens, logits = model.generate(prompt, **options), model(prompt, use_cache=False).logits
    graphed(model)
    assert torch.equal(model.generate(prompt, **options), tokens)
    for _ in range(SETTLE):
        output = model(prompt, use_cache=False)
        torch.testing.assert_close(output.logits, logits)
    assert amdtune.report(model).whole_calls[-1].form == "graph"


@pytest.mark.gpu
def test_calls_first_met_under_capture_are_tuned_outside_it(fakes):
    launched_under_capture = []

    def gelu(x, approximate):
        launched_under_capture.append(torch.cuda.is_current_stream_capturing())
        return F.gelu(x)

    fakes.add("gelu", gelu)
    function = graphed(lambda x: F.gelu(x) if torch.cuda.is_current_stream_capturing() else x * 1, fake=True)
    x = randn(4)
    for _ in range(SETTLE):
        function(x)
    assert verdict(function).form == "graph"
    assert launched_under_capture[-1]
    assert not launched_under_capture[0]


@pytest.mark.gpu
def test_the_users_own_capture_tunes_nothing_and_holds_known_winners(fakes):
    fake, x, weight = fakes.add(), randn(4, 8), randn(8, 8)
    graph = torch.cuda.CUDAGraph()
    with amdtune.tuned(backends=["fake"]):
        F.linear(x, weight)
        calls, timings = fake.calls, fakes.timings
        with torch.cuda.graph(graph):
            known, new = F.linear(x, weight), F.linear(x[:2], weight)
    assert (fake.calls, fakes.timings) == (calls + 1, timings)
    graph.replay()
    torch.testing.assert_close(known[:2], new)


@pytest.mark.gpu
def test_threads_share_a_graph():
    model, failures = graphed(nn.Linear(64, 64).cuda()), []

    def work():
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            for index in range(60):
                x = torch.full((8, 64), float(index), device="cuda")
                if not torch.allclose(model(x), F.linear(x, model.weight, model.bias), atol=1e-3):
                    failures.append(index)
            finished.append(1)

    finished, threads = [], [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (failures, len(finished), verdict(model).form) == ([], 4, "graph")


@pytest.mark.gpu
def test_the_number_of_graphs_is_bounded(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", len(graphs._memory) + 2)
    function = graphed(lambda x: x * 2)
    for size in range(1, 6):
        x = randn(size)
        for _ in range(SETTLE):
            assert torch.equal(function(x), x * 2)
    assert len(graphs._memory) <= graphs.MAX_GRAPHS
    assert "as many graphs" in str(amdtune.report(function))
