"""The matplotlib backend of a rank in a notebook. Like the inline one, it closes what it shows."""

import sys
import traceback
from typing import Any

from matplotlib._pylab_helpers import Gcf
from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg

from oarlock.launcher.notebook import rank


class FigureManager(FigureManagerBase):  # type: ignore[misc]
    def show(self) -> None:
        Gcf.destroy(self)  # This comes first, so that a figure that cannot be drawn fails once.
        figure = self.canvas.figure
        if len(figure.get_children()) > 1:  # Even an empty figure has its background.
            rank.display(figure)

    @classmethod
    def pyplot_show(cls, *, block: Any = None) -> None:
        for manager in _open_figures():
            manager.show()


class FigureCanvas(FigureCanvasAgg):  # type: ignore[misc]
    manager_class = FigureManager


def show_at_end() -> None:
    """A figure that cannot be drawn must neither fail a cell that has ended, nor hide its error."""
    for manager in _open_figures():
        try:
            manager.show()
        except Exception as error:
            text = "".join(traceback.format_exception_only(error)).rstrip()
            print(f"oarlock: a figure cannot be drawn: {text}", file=sys.stderr)


def _open_figures() -> list[FigureManager]:
    managers = [each for each in Gcf.get_all_fig_managers() if isinstance(each, FigureManager)]
    return sorted(managers, key=lambda manager: manager.num)
