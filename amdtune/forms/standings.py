"""How the forms of a whole call stand, by name. Each of the user's own calls gives one measurement."""

from collections import Counter
from collections.abc import Sequence

from amdtune.forms.form import Form

_MARGIN = 1.02  # by which a form must beat a plainer one
_CLEAR_LOSS = 1.25
_SCREENING_CALLS, _FINAL_CALLS = 2, 5
_MOST_UNMEASURED = 12  # calls of a form that went to tuning, compiling or capturing, before it is given up


class Standings:
    def __init__(self, forms: Sequence[Form], notes: list[str]) -> None:
        """`forms` are in order of plainness. The reason for a withdrawal goes to `notes`."""
        self.forms = [form.name for form in forms]
        self._notes = notes
        self._waiting = {form.name for form in forms if form.compiles}
        self._in_channels_last = {form.name for form in forms if form.channels_last}
        self._seconds: dict[str, list[float]] = {form: [] for form in self.forms}
        self._unmeasured: Counter[str] = Counter()

    @property
    def times(self) -> dict[str, float]:
        """Each form's least, as noise only ever adds time."""
        return {form: min(seconds) for form, seconds in self._seconds.items() if seconds}

    @property
    def winner(self) -> str | None:
        return self.forms[0] if len(self.forms) == 1 else None

    def next_form(self) -> str:
        return min(reversed(self.forms), key=lambda form: (form in self._waiting, len(self._seconds[form])))

    def record(self, form: str, seconds: float | None, steady: bool = True) -> None:
        """None is a call that measured nothing. One that is not `steady` met new shapes; it counts if all do."""
        if seconds is not None and (steady or self._unmeasured[form] >= 2):
            self._seconds[form].append(max(seconds, 1e-9))
        else:
            self._unmeasured[form] += 1
            if self._unmeasured[form] >= _MOST_UNMEASURED and not self._seconds[form]:
                self.withdraw(form, f"{form} was never measured, as no call came twice")
        self._narrow()

    def withdraw(self, form: str, reason: str | None = None) -> None:
        if form in self.forms and len(self.forms) > 1:
            self.forms.remove(form)
            self._notes += [reason] if reason else []
            self._narrow()

    def _admit_compiled_forms(self) -> None:
        """In one layout. Compiling hides copies that channels-last needs, so that must lose clearly."""
        waiting, self._waiting, times = self._waiting, set(), self.times
        layouts = self._in_channels_last, set(self._seconds) - self._in_channels_last
        turned, plain = (min((times[form] for form in layout if form in times), default=0) for layout in layouts)
        if turned:
            kept = layouts[1] if 0 < plain * _CLEAR_LOSS < turned else layouts[0]
            self.forms = [form for form in self.forms if form in kept or form not in waiting]

    def _narrow(self) -> None:
        if all(form in self._waiting or len(self._seconds[form]) >= _SCREENING_CALLS for form in self.forms):
            self._admit_compiled_forms()
        rounds = min(len(self._seconds[form]) for form in self.forms)
        if rounds < _SCREENING_CALLS:
            return
        least = {form: min(self._seconds[form]) for form in self.forms}
        limit = min(least.values()) * (_MARGIN if rounds >= _FINAL_CALLS else _CLEAR_LOSS)
        self.forms = [form for form in self.forms if least[form] <= limit][: 1 if rounds >= _FINAL_CALLS else None]
