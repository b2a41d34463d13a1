"""Charts, drawn as inline SVG. matplotlib is imported only when one is drawn."""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Text stays text: selectable in the page, and never read as TeX.
_STYLE = {"svg.fonttype": "none", "text.parse_math": False, "axes.formatter.useoffset": False}
_MAX_MARKED_POINTS = 40


class Point(NamedTuple):
    x: float
    y: float
    label: str = ""


@dataclass(frozen=True)
class Lines:
    title: str
    x_label: str
    y_label: str
    series: Mapping[str, Sequence[Point]]
    is_joined: bool = True  # False gives a scatter plot.

    def svg(self) -> str:
        return _render(self._draw, height_in=4.5)

    def _draw(self, axes: Axes) -> None:
        lines = []
        for index, points in enumerate(self.series.values()):
            is_sparse = len(points) <= _MAX_MARKED_POINTS
            lines += axes.plot(
                [point.x for point in points],
                [point.y for point in points],
                linestyle="-" if self.is_joined else "",
                marker="os^Dv"[index % 5] if is_sparse else "" if self.is_joined else ".",
            )
            for x, y, label in filter(lambda point: point.label, points):
                axes.annotate(label, (x, y), (4, 4), textcoords="offset points", fontsize=8)
        axes.set(xlabel=self.x_label, ylabel=self.y_label, xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
        if lines:
            axes.legend(lines, list(self.series), loc="upper left", bbox_to_anchor=(1, 1))


@dataclass(frozen=True)
class HeatMap:
    """`values[row][column]` is a share between 0 (bad) and 1 (good), or None for no result."""

    title: str
    x_label: str
    y_label: str
    columns: Sequence[str]
    rows: Sequence[str]
    values: Sequence[Sequence[float | None]]

    def svg(self) -> str:
        return _render(self._draw, height_in=1.2 + 0.4 * len(self.rows))

    def _draw(self, axes: Axes) -> None:
        shares = [[math.nan if value is None else value for value in row] for row in self.values]
        axes.pcolormesh(shares, cmap="RdYlBu", vmin=-0.25, vmax=1.4, edgecolors="white")
        for y, row in enumerate(self.values):
            for x, value in enumerate(row):
                text = "-" if value is None else f"{value:.0%}"
                axes.text(x + 0.5, y + 0.5, text, ha="center", va="center", fontsize=8)
        axes.set_xticks([x + 0.5 for x in range(len(self.columns))], self.columns)
        axes.set_yticks([y + 0.5 for y in range(len(self.rows))], self.rows)
        axes.set(xlabel=self.x_label, ylabel=self.y_label)
        axes.invert_yaxis()


def _render(draw: Callable[[Axes], None], height_in: float) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts draw the text.
        figure = Figure(figsize=(9, height_in))
        draw(figure.subplots())
        figure.savefig(out := io.StringIO(), format="svg", bbox_inches="tight")
    document = out.getvalue()
    return document[document.index("<svg") :]
