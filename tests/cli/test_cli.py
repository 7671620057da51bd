"""`show`, `merge`, and mistakes in any command."""

import json
import os
import re
import sys
from html.parser import HTMLParser

import pytest
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import amdtune
from amdtune.offline.inventory import Inventory
from tests.cache.test_results_file import mutated
from tests.cli.helpers import FUZZ, batches_of, command, record, rows_of, w, x
from tests.fakes import ROOT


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


def test_show_reads_the_default_file_and_gives_only_counts_that_were_recorded(cli, results, tmp_path, fakes):
    record(results, 7, times=50)
    with amdtune.tuned():
        F.gelu(x), F.gelu(x)
    rows = json.loads(cli("show", "--json", "--html", tmp_path / "page.html")[0])["rows"]
    assert {row["op"]: row["calls"] for row in rows} == {"linear": 50, "gelu": None}
    assert re.findall(r"float32 +(\d*) +[a-z]", cli("show")[0]) == ["", "50"]
    assert re.findall(r"float32, (\d+) calls", (tmp_path / "page.html").read_text()) == ["50"]


def test_a_size_with_a_race_of_its_own_has_one_row(cli, results, fakes):
    for rows, backend in (20, "first"), (30, "second"):
        fakes.add(backend=backend)
        with amdtune.tuned(persist=(path := results.with_name(backend)), backends=[backend]):
            F.linear(x.new_ones(rows, 8), w)
        with results.open("a") as joined:
            print(json.dumps({**json.loads(path.read_text()), "key": f"linear(at {rows})"}), file=joined)
    assert sorted((row["shapes"][0][0], row["backend"]) for row in rows_of(cli, results)) == [
        (20, "first"),
        (30, "second"),
    ]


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
        ("tune unusable.csv --persist new", "no call that can be tuned"),
        ("tune ours --ops conv2d --persist new", "no call of the ops that --ops allows"),
        ("show", "there are no results in"),
        ("tune ours --persist notes", "not a results file"),
        ("tune ours --persist .", "is the folder"),
        ("tune ours --device gpu", "no device 'gpu'"),
        ("tune ours --backends tritn", "Did you mean 'triton'"),
        ("tune ours --skip-stock gelu,conv2", "unknown op 'conv2'"),
        ("run --skip-stock conv2 a.py", "unknown op 'conv2'"),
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
    (tmp_path / "unusable.csv").write_text("Validator,PT_VERSION,2.9.0\n")
    record(tmp_path / "ours", 6)
    (line,) = cli(*arguments.split(), status=2)[1].splitlines()
    assert message in line
    assert (tmp_path / "notes").read_text() == "my notes\n"
    assert not (tmp_path / "new").exists()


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
    batches_of(Inventory().read(path, lambda _: None).calls())
