"""A results file as one self-contained web page, with no script in it."""

import html
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from amdtune.offline.summary import UNCOUNTED, Listed
from amdtune.scope.report import TRIAL_HEADERS, Row, printable, shapes_text, trial_cells, winner_text

_ROWS_SHOWN = 500
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b5ea7")
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h2 { margin-top: 2rem; font-size: 1.15rem; }
.chart { display: grid; grid-template-columns: fit-content(16rem) 1fr max-content; gap: .4rem .8rem;
  align-items: center; }
.bar { height: .7rem; min-width: 2px; border-radius: 2px; margin: 1px 0; }
.note { color: GrayText; }
details { border-top: 1px solid #8884; padding: .35rem 0; }
summary { cursor: pointer; }
table { border-collapse: collapse; margin: .5rem 0 .5rem 1rem; font-size: .9rem; }
td, th { text-align: left; padding: .15rem 1rem .15rem 0; font-variant-numeric: tabular-nums; }
"""
_GREY = "#999"


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def _chart(bars: Iterable[tuple[str, Sequence[tuple[float, str]], str]]) -> str:
    """Each item is a label, its bars as (length, colour), and a figure."""
    items = list(bars)
    longest = max((length for _, lengths, _ in items for length, _ in lengths), default=0) or 1
    cells = []
    for label, lengths, figure in items:
        drawn = (f'<div class="bar" style="width:{100 * n / longest:.1f}%;background:{c}"></div>' for n, c in lengths)
        cells.append(f"<div>{_text(label)}</div><div>{''.join(drawn)}</div><div>{_text(figure)}</div>")
    return f'<div class="chart">{"".join(cells)}</div>' if items else '<p class="note">Nothing is tuned yet.</p>'


def _where_time_goes(rows: Sequence[Row]) -> str:
    tuned: defaultdict[str, float] = defaultdict(float)
    stock: defaultdict[str, float] = defaultdict(float)
    for row in rows:
        if row.time:
            tuned[row.op] += row.time * row.calls
            stock[row.op] += row.time * row.calls + row.time_saved
    return _chart(
        (op, [(stock[op], _GREY), (tuned[op], _COLOURS[0])], f"{stock[op] * 1e3:.2f} \u2192 {tuned[op] * 1e3:.2f} ms")
        for op in sorted(stock, key=stock.__getitem__, reverse=True)
    )


def _who_wins(rows: Sequence[Row]) -> str:
    wins = Counter(row.backend or "untuned" for row in rows)
    saved = {backend: sum(row.time_saved for row in rows if row.backend == backend) for backend in wins}
    return _chart(
        (
            backend,
            [(count, _COLOURS[place % len(_COLOURS)] if saved[backend] else _GREY)],
            f"{count} distinct, {saved[backend] * 1e3:.2f} ms saved",
        )
        for place, (backend, count) in enumerate(wins.most_common())
    )


def _details(listed: Listed) -> str:
    row = listed.row
    speedup = f", {row.speedup:.2f}x, {row.time_saved * 1e3:.2f} ms saved" if row.speedup and row.time_saved else ""
    calls = f", {row.calls} calls" if listed.is_counted else ""
    title = f"<b>{_text(row.op)}</b> {_text(f'{shapes_text(row)} {row.dtype}{calls}')}"
    head = "".join(f"<th>{header}</th>" for header in TRIAL_HEADERS)
    body = "".join(f"<tr>{''.join(f'<td>{_text(cell)}</td>' for cell in trial_cells(t))}</tr>" for t in row.trials)
    machine = f" on {listed.machine}" if listed.machine else ""
    return (
        f"<details><summary>{title}: <b>{_text(winner_text(row))}</b>{speedup}</summary>"
        f'<p class="note">{_text(listed.key + machine)}</p><table><tr>{head}</tr>{body}</table></details>'
    )


def page(title: str, listed: Sequence[Listed]) -> str:
    rows = [each.row for each in listed]
    machines = "; ".join(map(str, dict.fromkeys(each.machine for each in listed if each.machine)))
    saved = sum(row.time_saved for row in rows) * 1e3
    more = f'<p class="note">And {len(rows) - _ROWS_SHOWN} more.</p>' if len(rows) > _ROWS_SHOWN else ""
    uncounted = "" if all(each.is_counted for each in listed) else f'<p class="note">{_text(UNCOUNTED)}</p>'
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>amdtune: {_text(title)}</title><style>{_STYLE}</style></head><body>
<h1>amdtune: {_text(title)}</h1>
<p>{len(rows)} distinct calls. Winners save {saved:.2f} ms over all of them.
<span class="note">{_text(machines)}</span></p>{uncounted}
<h2>Where time goes <span class="note">(grey: stock, blue: tuned)</span></h2>{_where_time_goes(rows)}
<h2>Who wins</h2>{_who_wins(rows)}
<h2>Calls, by time saved</h2>{"".join(map(_details, listed[:_ROWS_SHOWN]))}{more}
</body></html>
"""
