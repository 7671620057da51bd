"""Putting every thread of a program in a scope, from the moment at which the program imports torch."""

import contextlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from amdtune.scope.scope import Scope


class _Thread(threading.local):
    exits: contextlib.ExitStack | None = None  # of a thread that has yet to enter the scope
    imports = 0  # that are under way, of the modules which making the scope needs
    is_finding = False


class Everywhere:
    """An import hook that makes the scope, and a patch of `Thread.start` that enters it.

    Both are for good: the program's threads may start others after its main thread has ended.
    """

    def __init__(self, make_scope: Callable[[], "Scope"], needs: Collection[str]) -> None:
        """`make_scope` imports the packages that it `needs`, so it cannot run while they are half imported."""
        self._make_scope, self._needs = make_scope, {"torch", "amdtune", *(name.partition(".")[0] for name in needs)}
        self.scope: Scope | None = None
        self._thread = _Thread()
        self._claim = threading.Lock()  # never released: the scope is made once
        self._hook = self._enter  # one object that stays alive: Python 3.11 may call a hook once it has been unset

    def install(self) -> None:
        start = threading.Thread.start

        def start_in_scope(thread: threading.Thread) -> None:
            work = thread.run  # a subclass may have its own

            def work_in_scope() -> None:
                del thread.run  # or the thread would hold itself
                with self.on_this_thread():
                    self._watch_for_scope()
                    work()

            if not thread.name.startswith("amdtune") and thread.ident is None:
                thread.run = work_in_scope  # type: ignore[method-assign]
                self._watch_for_scope()
            start(thread)

        threading.Thread.start = start_in_scope  # type: ignore[method-assign, assignment]
        if self.scope is None:
            sys.meta_path.insert(0, self)

    def make_scope(self) -> None:
        if self._claim.acquire(blocking=False):
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            self.scope = self._make_scope()

    @contextlib.contextmanager
    def on_this_thread(self) -> Iterator[None]:
        with contextlib.ExitStack() as self._thread.exits:
            try:
                self._enter()
                yield
            finally:
                self._stop_watching()
                self._thread.exits = None

    def _enter(self, *_: object) -> None:
        if self.scope and (exits := self._thread.exits):
            self._thread.exits = None
            self._stop_watching()
            exits.enter_context(_inside(self.scope))

    def _watch_for_scope(self) -> None:
        """Another thread may be the one to import torch. Only a profile hook can then act on this one."""
        if self._thread.exits and sys.getprofile() is None:
            sys.setprofile(self._hook)

    def _stop_watching(self) -> None:
        if sys.getprofile() is self._hook:
            sys.setprofile(None)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        thread = self._thread
        if thread.is_finding or thread.imports or name.partition(".")[0] not in self._needs:
            return None
        thread.is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            thread.is_finding = False
        if spec and isinstance(loader := spec.loader, SourceFileLoader):

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                with self._importing():
                    loader.exec_module(module)

            loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        self._stop_watching()  # it would slow the import
        self._thread.imports += 1
        try:
            yield
        finally:
            self._thread.imports -= 1
        if "torch" in sys.modules and not self._thread.imports:
            self.make_scope()
        self._enter()
        if threading.active_count() > 1:
            self._watch_for_scope()


@contextlib.contextmanager
def _inside(scope: "Scope") -> Iterator[None]:
    with scope:
        yield
