"""An op that is defined in one file gets all that the built-in ones have. Other processes keep it out of this one."""

import json

from amdtune.tuning.selftest.findings import Findings
from tests.cli.helpers import command
from tests.fakes import run_python


def test_it_is_intercepted_raced_stored_and_reported(results, intercept):
    code = """
        from tests.ops import toy_op
        fakes.add("softplus", toy_op.stable, backend="toy", name="quick")
        for on_miss in ("tune", "error"):
            with amdtune.tuned(intercept=sys.argv[1], on_miss=on_miss) as scope:
                out = F.softplus(x, 2)
        torch.testing.assert_close(out, F.softplus(x, 2))
        (row,) = scope.report().rows
        print(row.op, row.candidate, [trial.name for trial in row.trials if trial.reason])
    """
    assert run_python(code, intercept) == "softplus quick ['naive']"
    (row,) = json.loads(command("show", results, "--json", "--import", "tests.ops.toy_op").communicate()[0])["rows"]
    assert (row["key"], row["candidate"]) == ("softplus(float32[4,8], 2.0)", "quick")


def test_it_is_self_tested(tmp_path):
    code = """
        from pathlib import Path
        from amdtune.tuning.selftest.examine import cases_for, examine
        from tests.ops import toy_op
        cpu = torch.device("cpu")
        cases = cases_for("toy", cpu, ["softplus"], ["float32"])
        examine(Path(sys.argv[1]), "toy", cpu, cases, quick=False, modules=[toy_op.__name__])
    """
    run_python(code, tmp_path / "findings.jsonl")
    found = {(each.family, each.case): each.right for each in Findings.read(tmp_path / "findings.jsonl").all}
    assert found == {("stable", "view"): 1, ("stable", "steep"): 1, ("naive", "view"): 0, ("naive", "steep"): 0}
