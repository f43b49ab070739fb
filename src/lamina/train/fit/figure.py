"""A figure that notebooks show. Matplotlib's own need pyplot for that, and its global state."""

import io

from matplotlib.figure import Figure


class ShownFigure(Figure):
    def _repr_png_(self) -> bytes:
        self.savefig(content := io.BytesIO(), format="png")
        return content.getvalue()
