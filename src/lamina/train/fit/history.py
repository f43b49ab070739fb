"""The results of each epoch."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from lamina.errors import ArgumentError, StateError, needs_extra
from lamina.train.objectives.tally import Results, scalars
from lamina.train.storage import files

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class History(list[Results]):
    """A list with a dict for each epoch."""

    def plot(self, path: files.PathLike | None = None) -> Figure:
        """A panel for the loss and for each metric, saved to `path` in the format of its suffix."""
        with needs_extra("plot"):
            from matplotlib.ticker import MaxNLocator

            from lamina.train.fit.figure import ShownFigure
        rows = [scalars(results) for results in self]
        names = [*dict.fromkeys(name.removeprefix("val_") for row in rows for name in row)]
        if not names:
            raise StateError("the history is empty, so there is nothing to plot")
        lines = math.ceil(len(names) / 3)
        columns = math.ceil(len(names) / lines)
        figure = ShownFigure((4.2 * columns, 3.2 * lines), dpi=120, layout="constrained")
        for number, name in enumerate(names, 1):
            panel = figure.add_subplot(lines, columns, number, xlabel="epoch")
            for label, key in (("training", name), ("validation", f"val_{name}")):
                if points := [(at, row[key]) for at, row in enumerate(rows, 1) if key in row]:
                    panel.plot(*zip(*points, strict=True), ".-", label=label)
            panel.set_title(name, parse_math=False)
            panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
            panel.spines[["top", "right"]].set_visible(False)
            panel.grid(alpha=0.3)
        figure.axes[0].legend(frameon=False)
        if path is not None:
            file, formats = files.path_of(path), figure.canvas.get_supported_filetypes()
            if file.suffix[1:].lower() not in formats:
                raise ArgumentError(f"{files.quoted(file)} must end in one of {', '.join(formats)}")
            with files.attempting("write", file):
                file.parent.mkdir(parents=True, exist_ok=True)
                figure.savefig(file)
        return figure
