"""Joining a running ComfyUI: its prompts, its settings and its page."""

import contextlib
import functools
import json
from importlib import import_module
from pathlib import Path
from typing import Any

from amdtune.forms.whole_calls import running
from amdtune.integrations.comfyui import models, status

WEB_DIRECTORY = str(Path(__file__).with_name("web"))
SETTING = "amdtune.TuneEveryWorkflow"  # web/amdtune.js puts it in the page


class Switch:
    """The setting that tunes every workflow. Until it is first on, no model's class is patched."""

    def __init__(self) -> None:
        self.is_on = self._has_patched = False

    def follow(self, settings: Path) -> None:
        with contextlib.suppress(OSError, ValueError):  # there are none yet, or the page is just saving them
            stored = json.loads(settings.read_bytes())
            self.is_on = isinstance(stored, dict) and stored.get(SETTING) is True
        if self.is_on and not self._has_patched:
            self._has_patched = True
            models.tune_every_model(lambda: self.is_on)


@functools.cache
def join() -> None:
    _watch_prompts()
    _add_routes()


def _watch_prompts() -> None:
    executor, switch = import_module("execution").PromptExecutor, Switch()
    execute = executor.execute

    @functools.wraps(execute)
    def execute_undisturbed(*args: Any, **kwargs: Any) -> Any:
        """Tuning gives way before the prompt loads a model, as ComfyUI plans by the memory that is free then."""
        users = import_module("folder_paths").get_user_directory()
        switch.follow(Path(users, "default", "comfy.settings.json"))
        return running(functools.partial(execute, *args, **kwargs))

    executor.execute = execute_undisturbed


def _add_routes() -> None:
    web, routes = import_module("aiohttp.web"), import_module("server").PromptServer.instance.routes

    async def progress(_: object) -> Any:
        return web.json_response({"left": status.calls_left()})

    async def report(_: object) -> Any:
        return web.Response(text=status.report_text())

    routes.get("/amdtune/progress")(progress)
    routes.get("/amdtune/report")(report)
