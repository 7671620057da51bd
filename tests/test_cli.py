"""Record, tune offline, deploy, show and merge."""

import codecs
import json
import os
import signal
import subprocess
import sys
import textwrap
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import amdtune
from amdtune.cli import main
from amdtune.offline import schedule, tunableop
from amdtune.offline.inventory import Inventory, NotOurs
from amdtune.ops import describe, key_of
from amdtune.ops.gemm import LINEAR, MATMUL
from tests.fakes import ROOT
from tests.test_results_file import mutated

x, w = torch.randn(4, 8), torch.randn(6, 8)
PLUGIN = ["--import", "tests.offline_plugin", "--device", "cpu"]


@pytest.fixture
def cli(capfd):
    def run(*arguments, status=0):
        capfd.readouterr()
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as error:
            code = error.code
        out, errors = capfd.readouterr()
        assert code == status, errors
        return out, errors

    return run


def command(*arguments, launcher=("-m", "amdtune"), **options):
    line = [sys.executable, *launcher, *map(str, arguments)]
    return subprocess.Popen(line, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def record(path, *widths, times=1):
    with amdtune.tuned(persist=path, on_miss="record"):
        for width in widths * times:
            F.linear(x, torch.ones(width, 8))


def inventory_of(path):
    return Inventory().read(path, pytest.fail)


def rows_of(cli, path):
    return json.loads(cli("show", path, "--json")[0])["rows"]


def test_run_covers_threads_and_passes_arguments_and_the_exit_status(tmp_path, results):
    script = tmp_path / "program.py"
    script.write_text(
        textwrap.dedent("""
            import sys, threading, torch
            class Worker(threading.Thread):
                def run(self):
                    for _ in range(3):
                        torch.nn.functional.gelu(torch.ones(5))
            Worker().start()
            print(__name__, sys.argv[1:])
            sys.exit(7)
        """)
    )
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    runs = [
        command("run", "--on-miss", "record", *p, "--budget", "-m", "a b", env=environment)
        for p in ([script], ["-m", "program"])
    ]
    assert [(run.communicate()[0], run.returncode) for run in runs] == [("__main__ ['--budget', '-m', 'a b']\n", 7)] * 2
    assert [(call.op, count) for call, count in inventory_of(results).counts.items()] == [("gelu", 6)]


def test_record_tune_deploy(cli, results, tmp_path, fakes):
    padded, image = torch.randn(4, 32)[:, 1:9], torch.randn(1, 4, 5, 5).to(memory_format=torch.channels_last)

    def program():
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            F.scaled_dot_product_attention(image, image, image, torch.ones(5, 5, dtype=torch.bool))
        return F.linear(padded, w), F.linear(padded, w), F.group_norm(image, 2, eps=1e-3)

    with torch.no_grad(), amdtune.tuned(on_miss="record"):
        program()
    assert sorted((row["calls"], row["backend"]) for row in rows_of(cli, results)) == [(1, None), (1, None), (2, None)]
    recorded, out = results.read_bytes(), tmp_path / "tuned.jsonl"
    assert "3 tuned" in cli("tune", results, "--persist", out, *PLUGIN, "--backends", "quick")[0]
    assert results.read_bytes() == recorded
    assert {entry.call for entry in inventory_of(out).entries.values()} == set(inventory_of(results).counts)
    assert rows_of(cli, out)[0].items() >= {"op": "linear", "calls": 2, "backend": "quick"}.items()

    fake, shipped = fakes.add(backend="quick", name="kernel"), out.read_bytes()
    for grad_mode in (torch.no_grad, torch.inference_mode):
        with grad_mode(), amdtune.tuned(persist=out, on_miss="error"):
            program()
    assert (fake.calls, fakes.timings, out.read_bytes()) == (4, 0, shipped)

    fake.handle.remove()
    fakes.add(backend="quick", name="kernel", version="2")
    with pytest.warns(UserWarning, match="quick version '', not '2'"), amdtune.tuned(persist=out, on_miss="stock"):
        program()


def test_crashes_and_hangs_are_written_down_and_the_work_goes_on(cli, results):
    record(results, 6)
    errors = cli("tune", results, *PLUGIN, "--backends", "quick,crashes,hangs", "--timeout", 0.5)[1]
    (row,) = rows_of(cli, results)
    reasons = {trial["backend"]: trial["reason"] for trial in row["trials"]}
    assert row["backend"] == "quick"
    assert "Aborted" in reasons["crashes"]
    assert "hung" in reasons["hangs"]
    assert "crashes/kernel is set aside" in errors


def test_other_hardware_is_tuned_again_and_what_cannot_be_is_skipped(cli, results, fakes):
    with amdtune.tuned():
        F.linear(x, w)
    theirs = results.read_text().replace(torch.__version__, "2.0.0")
    huge = theirs.replace('"shape":[6,8]', f'"shape":[{2**36},8]').replace("[6,8]", "[huge]")
    rejected = theirs.replace('"shape":[6,8]', '"shape":[7,5]').replace("[6,8]", "[7,5]")
    results.write_text(theirs + "{oops\n" + huge + rejected)
    out, errors = cli("tune", results, "--device", "cpu")
    assert "1 tuned, 0 already known, 2 skipped" in out
    assert f"{results}:2: " in errors
    assert "too large" in errors
    assert "cannot be multiplied" in errors
    with pytest.warns(UserWarning, match="skipped 1"), amdtune.tuned(on_miss="error"):
        F.linear(x, w)


def test_the_costliest_calls_come_first(results):
    record(results, 2, times=1000)
    record(results, 3, 400)
    tasks = schedule.tasks_for(inventory_of(results).calls(), ["cpu"])
    assert [task.calls[0].args[1].shape[0] for task in tasks] == [2, 400, 3]


def test_tuning_resumes_after_ctrl_c_and_after_its_budget(cli, results):
    record(results, *range(1, 7))
    assert "6 left" in cli("tune", results, "--budget", 0)[0]
    process = command("tune", results, *PLUGIN, "--backends", "slow", start_new_session=True)
    while process.poll() is None and not inventory_of(results).entries:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.05)
    os.killpg(process.pid, signal.SIGINT)
    out, errors = process.communicate()
    assert (process.returncode, errors) == (130, "")
    assert "run the command again" in out
    done = len(inventory_of(results).entries)
    assert f"{6 - done} tuned, {done} already known" in cli("tune", results, *PLUGIN, "--backends", "slow")[0]
    assert all(row["backend"] == "slow" for row in rows_of(cli, results))


def test_tuning_under_torchrun(results):
    record(results, *range(1, 12))
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port=29617",
        "-m",
        "amdtune",
    ]
    process = command(
        "tune", results, "--device", "cpu", launcher=launcher, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    )
    out, errors = process.communicate(timeout=200)
    assert (process.returncode, out.count("11 tuned")) == (0, 1), errors
    assert len(inventory_of(results).entries) == 11
    assert len(results.read_text().splitlines()) == 22


def test_merge_adds_counts_drops_superseded_lines_and_keeps_the_rest(cli, tmp_path, fakes):
    a, b, out = (tmp_path / name for name in "abc")
    record(a, 6, 7, times=2)
    record(b, 6, times=3)
    for backend in ("first", "second"):
        fakes.add(backend=backend)
        with amdtune.tuned(persist=b):
            F.linear(x, w)
    record(out, 9)
    future = b'{"format":9,"new":true}\n'
    a.write_bytes(a.read_bytes() + future)
    for _ in range(2):
        assert "format 9" in cli("merge", a, b, "-o", out)[1]
        rows = {row["shapes"][1][0]: (row["calls"], row["backend"]) for row in rows_of(cli, out)}
        assert rows == {6: (5, "first"), 7: (2, None), 9: (1, None)}
        assert len(out.read_bytes().splitlines()) == 5
    assert out.read_bytes().endswith(future)


def test_names_from_the_file_stay_text(cli, results, tmp_path, fakes):
    fakes.add(backend="<script>alert(1)</script>", name="\x1b[31m</td>\n")
    fakes.add(name="refuses", supports=lambda *_: '<img src="x">')
    with amdtune.tuned():
        F.linear(x, w), F.gelu(x)
    table, one_call = cli("show", results)[0], cli("show", results, "--call", 1)[0]
    assert table.index("linear") < table.index("gelu")
    assert "\x1b" not in table + one_call
    assert "\\x1b[31m" in table
    assert '<img src="x">' in one_call
    cli("show", results, "--html", tmp_path / "page.html")
    tags, text, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), text.append
    parser.feed((tmp_path / "page.html").read_text())
    assert not tags & {"script", "img", "link"}
    assert "<script>alert(1)</script>" in text


@pytest.mark.parametrize(("flags", "printed"), [((), "caf\\xe9"), (("--json",), "caf\\u00e9")])
def test_a_name_that_the_locale_lacks_is_escaped(results, fakes, flags, printed):
    fakes.add(name="caf\xe9")
    with amdtune.tuned():
        F.linear(x, w)
    out, errors = command("show", results, *flags, env={**os.environ, "PYTHONIOENCODING": "ascii"}).communicate()
    assert printed in out, errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show missing", "cannot read missing: No such file"),
        ("show .", "Is a directory"),
        ("show notes", "not a results file"),
        ("show ours --call 9", "has 1 rows"),
        ("show ours --html ours", "would overwrite"),
        ("tune missing", "No such file"),
        ("tune notes", "neither a results file nor"),
        ("tune ours --persist notes", "not a results file"),
        ("tune ours --persist .", "is the folder"),
        ("tune ours --device gpu", "no device 'gpu'"),
        ("tune ours --backends tritn", "Did you mean 'triton'"),
        ("tune ours --tolerance -1", "positive"),
        ("tune ours --fast", "unrecognized arguments"),
        ("merge ours -o notes", "not a results file"),
        ("merge ours missing -o new", "No such file"),
        ("run --on-miss skip a.py", "invalid choice"),
        ("run", "name a script"),
        ("run missing.py", "no file missing.py"),
        ("run -m no.such.module", "no module"),
    ],
)
def test_a_mistake_gets_one_clear_line(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "notes").write_text("my notes\n")
    record(tmp_path / "ours", 6)
    (line,) = cli(*arguments.split(), status=2)[1].splitlines()
    assert message in line
    assert (tmp_path / "notes").read_text() == "my notes\n"
    assert not (tmp_path / "new").exists()


def half(*shape):
    return torch.empty(shape, dtype=torch.float16)


@pytest.mark.parametrize(
    ("row", "op", "args"),
    [
        ("GemmTunableOp_Half_TN,tn_50_16_24,Gemm_Hipblaslt_TN_572,0.02", LINEAR, (half(16, 24), half(50, 24), None)),
        ("GemmAndBiasTunableOp_Half_TN,tn_48_32_24_ld_24_24_48", LINEAR, (half(2, 16, 24), half(48, 24), half(48))),
        (
            "GemmTunableOp_Half_NN,nn_40_8_16_ld_40_16_40,BLAS_PARAMS: - { a: 1, b }",
            MATMUL,
            (half(8, 16), half(16, 40), None),
        ),
        ("GemmTunableOp_Half_NT,nt_64_32_8_ld_64_64_64", MATMUL, (half(8, 64)[:, :32].t(), half(8, 64), None)),
        (
            "GemmTunableOp_Half_TN,tn_64_1_8_ld_8_8_64,Gemm_Rocblas_-1140856325,0.1",
            LINEAR,
            (half(1, 1, 8), half(64, 8), None),
        ),
        (
            "GemmStridedBatchedTunableOp_Half_TN,tn_12_16_8_B_3_ld_8_8_12",
            MATMUL,
            (half(3, 16, 8), half(3, 12, 8).mT, None),
        ),
        ("GemmStridedBatchedTunableOp_Half_NN,nn_8_16_12_B_3", MATMUL, (half(3, 16, 12), half(3, 12, 8), None)),
    ],
)
def test_a_tunableop_row_has_the_key_of_the_call_that_wrote_it(tmp_path, row, op, args):
    path = tmp_path / "tunableop.csv"
    path.write_bytes(codecs.BOM_UTF8 + f"Validator,PT_VERSION,2.5.0\r\n\r\n{row}\r\n".encode())
    (call,) = tunableop.read(path, pytest.fail)
    assert key_of(call) == key_of(describe(op, args))


def test_tunableop_scaled_rows_and_bad_rows(tmp_path):
    path, bad = tmp_path / "tunableop.csv", []
    path.write_text(
        "ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e5m2fnuz_BFloat16_TN,tn_64_8_32_ld_32_32_64_rw_1_bias_BFloat16\n"
        "GemmTunableOp_c10::complex<float>_NN,nn_1_2_3\n"
        "GemmTunableOp_Half_TN,tn_64_8\n"
        "GemmTunableOp_Half_TN,tn_64_8_32_ld_8_32_64\n"
        "GemmTunableOp_Half_TN,tn_0_8_32\n"
    )
    call, _ = tunableop.read(path, bad.append)
    assert ", ".join(map(str, call.args)) == (
        "float8_e4m3fnuz[8,32], float8_e5m2fnuz[32,64 order=1.0], float32[8,1], float32[1,64], bfloat16[64], None, "
        "torch.bfloat16, False"
    )
    causes = ["complex", "malformed", "leading dimension", "empty"]
    assert [(line.number, cause in line.cause) for line, cause in zip(bad, causes, strict=True)] == [
        (n, True) for n in range(2, 6)
    ]


def test_tuning_a_tunableop_file_makes_its_call_a_hit(cli, tmp_path, results):
    path = tmp_path / "tunableop_untuned0.csv"
    path.write_text(text := "GemmAndBiasTunableOp_Half_TN,tn_3072_1024_768_ld_768_768_3072\n")
    assert str(results) in cli("tune", path, "--device", "cpu", "--backends", "stock")[0]
    with amdtune.tuned(on_miss="error") as scope:
        F.linear(half(8, 128, 768).zero_(), half(3072, 768).zero_(), half(3072).zero_())
    assert scope.report().rows[0].backend == "stock"
    assert path.read_text() == text


FUZZ = settings(
    max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), database=None
)
PIECES = [
    "GemmTunableOp",
    "ScaledGemmTunableOp",
    "GemmStridedBatchedTunableOp",
    "_Half",
    "_Float8_e5m2",
    "_TN",
    ",tn",
    ",nt",
]
PIECES += [
    "_8",
    "_0",
    "_1",
    "_" + "9" * 18,
    "_B",
    "_ld",
    "_rw_1",
    "_bias_None",
    "\n",
    "\r",
    '"',
    "\0",
    "é",
    "Validator",
]


@FUZZ
@given(st.lists(st.sampled_from(PIECES), max_size=16), st.integers(0, 60))
def test_fuzzed_tunableop_files_get_a_message_and_no_crash(tmp_path, pieces, cut):
    path, bad = tmp_path / "fuzzed.csv", []
    text = "GemmTunableOp_Half_TN,tn_64_8_32_ld_32_32_64"[:cut] + "".join(pieces)
    path.write_bytes(text.encode())
    try:
        calls = tunableop.read(path, bad.append)
    except NotOurs:
        return
    assert calls or bad or "Validator" in text
    assert all(line.cause for line in bad)
    schedule.tasks_for(calls, ["cpu"])


@FUZZ
@given(data=st.data())
def test_fuzzed_results_files_get_a_message_and_no_crash(cli, tmp_path, data):
    lines = (ROOT / "tests" / "fixtures" / "format-1.jsonl").read_text().splitlines()
    line = json.loads(data.draw(st.sampled_from(lines)))
    part = "call" if "call" in line and data.draw(st.booleans()) else data.draw(st.sampled_from(list(line)))
    line[part] = mutated(line[part], data)
    path = tmp_path / "fuzzed.jsonl"
    path.write_text(json.dumps(line))
    out, errors = cli("show", path, "--html", tmp_path / "page.html", "--json")
    assert json.loads(out)["rows"] or "fuzzed.jsonl:1: " in errors or not (line.get("trials") or line.get("count"))
    schedule.tasks_for(Inventory().read(path, lambda _: None).calls(), ["cpu"])
