"""`amdtune run`."""

import os
import textwrap

from tests.cli.helpers import command, inventory_of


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
