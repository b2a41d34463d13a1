"""Lays out text, tables and charts on one page."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kvferry.report.charts import HeatMap, Lines


@dataclass(frozen=True)
class Text:
    title: str
    text: str
    is_verbatim: bool = False  # Folded away, in a fixed-width font.


@dataclass(frozen=True)
class Table:
    """The same table goes on a page and to a terminal."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]

    @property
    def cells(self) -> list[list[str]]:
        return [[cell_text(value) for value in row] for row in self.rows]

    def print(self) -> None:
        from rich import box, console, table, text

        shown = table.Table(title=text.Text(self.title), title_justify="left", box=box.SIMPLE_HEAD)
        for column in self.columns:
            shown.add_column(text.Text(column), overflow="fold")
        for row in self.cells:
            shown.add_row(*map(text.Text, row))
        terminal = console.Console()
        terminal.width = terminal.width if terminal.is_terminal else 200
        terminal.print(shown)


Block = Text | Table | Lines | HeatMap


def cell_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "-" if value is None else f"{value:,}" if type(value) is int else str(value)


def write(path: Path, title: str, blocks: Sequence[Block]) -> None:
    import jinja2

    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    page = pages.get_template("page.html").render(title=title, blocks=blocks)
    path.write_text(page, encoding="utf-8", errors="replace")
