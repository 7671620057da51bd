"""Modules that were pickled with 0.1.0 name their scope's class by this path."""

from amdtune.scope.scope import Scope

CallableAccount = Scope
