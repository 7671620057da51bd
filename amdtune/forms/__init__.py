"""The ways to run a whole call, one file a form, and their race. Importing a form adds it to `FORMS`."""

from amdtune.forms import intercepted, stock
from amdtune.forms.compiled import form as compiled
from amdtune.forms.compiled import graphed
from amdtune.forms.form import FORMS, Form, Outcome, Refusal
from amdtune.forms.graph import form as graph

__all__ = ["FORMS", "Form", "Outcome", "Refusal", "compiled", "graph", "graphed", "intercepted", "stock"]
