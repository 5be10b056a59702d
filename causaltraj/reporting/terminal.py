"""Results on standard output."""

from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from causaltraj.core.results import Result
from causaltraj.effects.fit import Diagnostic
from causaltraj.effects.result import Effects
from causaltraj.evaluation.comparing.comparison import Comparison
from causaltraj.evaluation.curves import Curves
from causaltraj.evaluation.gate import Gate
from causaltraj.logs.designs import ESTIMAND_MEANINGS
from causaltraj.reporting import tables
from causaltraj.reporting.text import number, visible

TOP_ROWS = 15
MARKS = {True: "ok", False: "WARNING", None: "skipped"}
UNFOLDED_WIDTH = 200


def say(line: Any) -> None:
    print(visible(line))


def show_table(table: tables.Table) -> None:
    shown = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(table.header):
        side = "left" if index < table.text_columns else "right"
        shown.add_column(Text(visible(title)), justify=side, overflow="fold")  # type: ignore[arg-type]
    for row in table.rows:
        shown.add_row(*(Text(visible(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=UNFOLDED_WIDTH)).print(shown)


def show(result: Result) -> None:
    say(result)
    table = result.to_frame()
    if isinstance(result, Effects):
        show_estimand(result)
        clearest = table.sort_values("p_value", kind="stable").head(TOP_ROWS)
        show_table(tables.states_table(clearest))
    elif isinstance(result, Curves):
        original, default = table[["original_return", "default_return"]].mean()
        say(f"Mean return: {number(original)} by the policy, {number(default)} by the default.")
        show_table(tables.curves_table(result))
    elif isinstance(result, Gate):
        show_table(tables.gate_table(result))
    elif isinstance(result, Comparison) and "summary" in table:
        show_table(tables.methods_table(result))
    elif isinstance(result, Comparison):
        show_table(tables.numbers_table(result.select("overall")))
        show_table(tables.numbers_table(result.select("state").head(TOP_ROWS)))
    else:
        show_table(tables.ranking_table(table.head(TOP_ROWS)))
    if isinstance(result, Effects) and result.calibration is not None:
        show_table(tables.numbers_table(result.calibration))
    for note in result.notes:
        say(note)


def show_estimand(effects: Effects) -> None:
    first = effects._table.iloc[0]
    say(f"An effect is {ESTIMAND_MEANINGS[first['estimand']]} (discount {first['discount']:.6g}).")


def show_diagnostics(checks: Iterable[Diagnostic]) -> None:
    for check in checks:
        say(f"[{MARKS[check.passed]}] {check.name}: {check.verdict}")
