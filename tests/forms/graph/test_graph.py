"""Graph replay: arguments, results, and what cannot be captured."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amdtune
from amdtune.forms.graph import form as graphs
from amdtune.tuning import timing
from tests.forms.graph.helpers import DEVICE, SETTLE, counting_replays, graphed, randn, settle, verdict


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


def test_replays_with_nested_arguments_and_results_that_are_the_callers(gpu):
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


@pytest.mark.parametrize("same_tensor", [True, False])
def test_in_place_updates_happen_once_a_call(gpu, same_tensor, intercept):
    counter = torch.zeros(4, device=DEVICE)

    @amdtune.tuned(graph=True, intercept=intercept)
    def function(x):
        counter.add_(1)
        return x.add_(1)[1:]

    tensors = [torch.zeros(4, device=DEVICE) for _ in range(1 if same_tensor else 30)]
    for call in range(30):
        tensor = tensors[call % len(tensors)]
        assert function(tensor).data_ptr() == tensor[1:].data_ptr()
    assert verdict(function).form == "graph"
    assert counter.tolist() == [30] * 4
    assert torch.stack(tensors).sum(0).tolist() == [30] * 4


@pytest.mark.parametrize(
    "change",
    [
        *CHANGES.values(),
        lambda model: model[0].weight.mul_(2),
        lambda model: setattr(model[0].weight, "data", randn(4, 4)),
        lambda model: model.cpu().to(DEVICE)[0].weight.add_(1),
        lambda model: model.train(),
    ],
)
def test_no_change_to_the_model_gives_a_stale_answer(gpu, change):
    model, x = graphed(small_model().to(DEVICE)), randn(64, 4)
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


def test_a_settled_graph_notices_how_it_is_called(gpu):
    runs, x = [], randn(8, 8)
    function = graphed(lambda a, b: runs.append(1) or a @ b)
    for _ in range(SETTLE):
        function(x, x.T)
    before = len(runs)
    for a, b in [(x, x.T), (x.T, x), (x, x), (x, randn(8, 8).T)]:
        torch.testing.assert_close(function(a, b), a @ b)
    assert len(runs) == before + 3
    with torch.autocast(DEVICE, torch.bfloat16):
        assert function(x, x.T).dtype == torch.bfloat16
    amdtune.disable()
    function(x, x.T)
    assert len(runs) == before + 5


def test_random_ops_stay_random(gpu):
    function, x = graphed(lambda x: x + torch.rand_like(x)), randn(8)
    results = {tuple(function(x).tolist()) for _ in range(30)}
    assert verdict(function).form == "graph"
    assert len(results) == 30


def timed(x):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    x = x * 2
    end.record()
    end.synchronize()
    return x if start.elapsed_time(end) >= 0 else None


def on_the_default_stream(x):
    with torch.cuda.stream(torch.cuda.default_stream()):
        return x * 2


GENERATOR = torch.Generator(DEVICE)
HAZARDS = {
    "item": lambda x: x * x.sum().item(),
    "branch": lambda x: x if x.sum() > -1e9 else -x,
    "tolist": lambda x: x * len(x.tolist()),
    "mask": lambda x: x + x[x > 0].sum(),
    "synchronize": lambda x: torch.cuda.synchronize() or x,
    "host data": lambda x: x + torch.tensor([1.0], device="cuda"),
    "list index": lambda x: x[[1, 0, 2, 3]],
    "cpu work": lambda x: x.cpu().exp().cuda(),
    "error check": lambda x: torch.linalg.cholesky(torch.diag(x * x + 1)),
    "text": lambda x: x * len(str(x)[:3]),
    "own generator": lambda x: x + torch.rand(4, device="cuda", generator=GENERATOR) * 0,
    "timing events": timed,
    "unrelated stream": on_the_default_stream,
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
def test_a_ruined_capture_leaves_the_process_healthy(gpu):
    """A custom operator waits for the GPU where nothing can see it coming."""
    counter, matrix = torch.zeros(1, device="cuda"), torch.eye(4, device="cuda") * 4

    @torch.library.custom_op("graph_tests::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / x.max().sqrt().item()

    @amdtune.tuned(graph=True)
    def function(x):
        counter.add_(1)
        return halve(x)

    for _ in range(SETTLE):
        torch.testing.assert_close(function(matrix), matrix / 2)
    assert counter.item() == SETTLE
    assert "no graph: capture failed" in str(verdict(function))
    test_random_ops_stay_random(gpu)


def test_gradients_are_never_lost(gpu):
    model, x = graphed(nn.Linear(4, 4).to(DEVICE)), randn(2, 4)
    with torch.enable_grad():
        for _ in range(SETTLE):
            model(x).sum().backward()
    assert model.bias.grad.tolist() == [2 * SETTLE] * 4
    assert "needs gradients" in str(verdict(model))


def test_a_growing_cache_and_hugging_face_outputs(gpu):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
    model, prompt = transformers.LlamaForCausalLM(config).to(DEVICE).eval(), torch.randint(100, (1, 5), device=DEVICE)
    options = {"max_new_tokens": 30, "min_new_tokens": 30, "do_sample": False, "cache_implementation": "dynamic"}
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


def test_the_number_of_graphs_is_bounded(gpu, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", len(graphs._memory) + 2)
    function = graphed(lambda x: x * 2)
    for size in range(1, 6):
        x = randn(size)
        for _ in range(SETTLE):
            assert torch.equal(function(x), x * 2)
    assert len(graphs._memory) <= graphs.MAX_GRAPHS
    assert "as many graphs" in str(amdtune.report(function))


RESULTS = {
    "transposed": lambda y: y.T,
    "with gaps": lambda y: y[:, 1::2],
    "expanded": lambda y: y[0].expand(3, 6),
    "chunks": lambda y: y.chunk(2, 1),
    "a whole and a row": lambda y: (y, y[1]),
    "the same twice": lambda y: (y, y),
    "as another type": lambda y: (y, y.view(torch.int16)),
    "empty": lambda y: (y[:0], y.new_empty(0, 2)),
}


@pytest.mark.parametrize("kind", RESULTS)
@pytest.mark.parametrize("of_argument", [False, True])
def test_results_have_stocks_strides_and_share_memory_as_stocks_do(gpu, kind, of_argument):
    def stock(x):
        results = RESULTS[kind](x if of_argument else x * 2)
        return results if isinstance(results, tuple) else (results,)

    function, inputs = graphed(stock), [randn(4, 6) for _ in range(SETTLE + 2)]
    all_results = [function(x) for x in inputs]
    assert verdict(function).form == "graph"
    for x, results in zip(inputs, all_results, strict=True):
        expected = stock(x.clone())
        for written in (False, True):
            if written:
                results[-1][:1].zero_()
                expected[-1][:1].zero_()
            for ours, theirs in zip(results, expected, strict=True):
                assert (ours.stride(), ours.storage_offset()) == (theirs.stride(), theirs.storage_offset())
                assert torch.equal(ours, theirs)


def test_a_result_that_is_state_or_a_view_of_it_stays_so(gpu):
    total = torch.zeros(4, device=DEVICE)
    function = graphed(lambda x: (total.add_(x), total[1:]))
    whole, part = settle(function, torch.ones(4, device=DEVICE))
    assert verdict(function).form == "graph"
    assert whole is total
    assert (part.data_ptr(), part.tolist()) == (total[1:].data_ptr(), [SETTLE] * 3)


def test_a_detached_weight_stays_detached(gpu):
    weight = nn.Parameter(randn(4))
    function = graphed(lambda x: (x * weight, weight.detach()))
    _, detached = settle(function, randn(4))
    assert verdict(function).form == "graph"
    assert (detached.data_ptr(), detached.requires_grad) == (weight.data_ptr(), False)


def test_an_argument_that_is_a_view_of_the_state_sees_the_calls_writes(gpu):
    table = torch.zeros(2 * SETTLE, 2, device=DEVICE)

    def step(row):
        table.add_(1)
        return row * 1

    function = graphed(step)
    assert [function(row)[0].item() for row in table] == list(range(1, 2 * SETTLE + 1))


def test_a_call_that_reshapes_its_argument_runs_eagerly(gpu):
    function, inputs = graphed(lambda x: x.t_() * 2), [randn(2, 3) for _ in range(SETTLE)]
    assert {(function(x).shape, x.shape) for x in inputs} == {((3, 2), (3, 2))}
    assert "the shape of a tensor" in str(verdict(function))


@pytest.mark.parametrize("inference", [False, True])
def test_autocast_inside_autocast_keeps_no_cached_cast(gpu, inference):
    layer, x = nn.Linear(64, 64).to(DEVICE), randn(8, 64)
    stock = torch.autocast(DEVICE, torch.bfloat16, cache_enabled=True)(lambda x: layer(x))
    function = graphed(stock)
    for _ in range(3):
        with torch.inference_mode() if inference else torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
            torch.testing.assert_close(settle(function, x), stock(x))
        litter = [torch.full((64, 64), torch.nan, dtype=torch.bfloat16, device=DEVICE) for _ in range(8)]
        layer.weight.mul_(2)
        del litter
    assert verdict(function).form == "graph"


@pytest.mark.gpu
def test_work_on_a_second_stream_is_captured():
    second = torch.cuda.Stream()

    def stock(x):
        second.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(second):
            y = x * 2
        torch.cuda.current_stream().wait_stream(second)
        return y + x

    function = graphed(stock)
    for x in [randn(4) for _ in range(SETTLE)]:
        torch.testing.assert_close(function(x), x * 3)
    assert verdict(function).form == "graph"


def test_a_graphed_model_inside_a_graphed_call(gpu):
    inner, x = graphed(nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1)).to(DEVICE)), randn(8, 4)
    settle(inner, x)
    outer = graphed(lambda x: inner(x) * 2)
    settle(outer, x)
    assert verdict(outer).form == "graph"
    inner[1].negative_slope = 0.5
    torch.testing.assert_close(outer(x), F.leaky_relu(inner[0](x), 0.5) * 2)


@pytest.mark.parametrize("omits", [False, True])
def test_where_a_capture_may_omit_work_a_replay_is_compared_with_an_eager_call(gpu, monkeypatch, omits):
    monkeypatch.setattr(gpu, "may_omit_work", True)
    new_recording, weight = gpu.new_recording, randn(4)

    def forgetful():
        recording = new_recording()
        end = recording.end

        def end_and_forget(replay):
            end(replay)
            recording.replay = lambda: None

        recording.end = end_and_forget
        return recording

    if omits:
        monkeypatch.setattr(gpu, "new_recording", forgetful)
    function = graphed(lambda x: x * weight)
    for x in [randn(4) for _ in range(SETTLE)]:
        torch.testing.assert_close(function(x), x * weight)
    assert verdict(function).form == ("stock" if omits else "graph")
    assert ("a replay did not give the eager call's result" in str(verdict(function))) == omits


def test_a_call_that_changes_memory_is_not_run_twice_to_compare(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "may_omit_work", True)
    total = torch.zeros(4, device=DEVICE)
    function = graphed(lambda x: total.add_(x) * 2)
    with counting_replays() as replays:
        settle(function, torch.ones(4, device=DEVICE))
    assert replays
    assert total.tolist() == [SETTLE] * 4


def test_a_graph_in_channels_last_returns_the_layout_that_the_caller_gave(gpu, monkeypatch):
    def time_whole_call(run):
        return run(), 0.1 if run.func.__self__.name == "graph+channels_last" else 1.0

    monkeypatch.setattr(timing, "time_whole_call", time_whole_call)
    stock = nn.Sequential(nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8)).to(gpu.device)
    model = amdtune.tuned(lambda image: stock(image), graph=True, keep_strides=False, backends=["torch"])
    for _ in range(25):
        image = torch.randn(2, 4, 12, 12, device=gpu.device)
        torch.testing.assert_close(model(image), stock(image), check_stride=True, atol=5e-3, rtol=0)
    assert amdtune.report(model).whole_calls[0].form == "graph+channels_last"
