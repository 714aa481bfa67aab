"""The matplotlib backend of a rank in a notebook. Like the inline one, it closes what it shows."""

from typing import Any

from matplotlib._pylab_helpers import Gcf
from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg

from oarlock.launcher.notebook import rank


class FigureManager(FigureManagerBase):  # type: ignore[misc]
    def show(self) -> None:
        rank.display(self.canvas.figure)

    @classmethod
    def pyplot_show(cls, *, block: Any = None) -> None:
        show_all()


class FigureCanvas(FigureCanvasAgg):  # type: ignore[misc]
    manager_class = FigureManager


def show_all() -> None:
    managers = [each for each in Gcf.get_all_fig_managers() if isinstance(each, FigureManager)]
    for manager in managers:
        Gcf.destroy(manager)  # This comes first, so that a figure that cannot be drawn fails once.
    for manager in sorted(managers, key=lambda manager: manager.num):
        if manager.canvas.figure.axes or len(manager.canvas.figure.get_children()) > 1:
            manager.show()
