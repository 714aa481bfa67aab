"""Turns a rank's objects into Jupyter's bundles, which hold data and metadata by MIME type."""

import base64
import functools
import io
import json
import sys
from typing import Any

Bundle = tuple[dict[str, Any], dict[str, Any]]

_KINDS = "html markdown svg png pdf jpeg latex json javascript mimebundle pretty"
_RICH_METHODS = ["_ipython_display_", *(f"_repr_{kind}_" for kind in _KINDS.split())]
_LINE_WIDTH = 79  # IPython breaks a longer list or dict into lines.
# More than this would freeze the browser, and the kernel holds several copies on the way.
_LONGEST_TEXT = 1_000_000  # characters
_LARGEST_BUNDLE = 64 << 20  # bytes
_WIDGET = "application/vnd.jupyter.widget-view+json"


def bundle_of(value: Any, include: Any = None, exclude: Any = None) -> Bundle:
    """IPython takes longer to import than a rank takes to start, so simple values do without."""
    figures = sys.modules.get("matplotlib.figure")
    if figures and isinstance(value, figures.Figure):
        image = io.BytesIO()
        value.savefig(image, format="png", dpi="figure", bbox_inches="tight")
        return {"text/plain": repr(value), "image/png": image.getvalue()}, {}
    if not any(hasattr(type(value), name) for name in _RICH_METHODS):
        text = repr(value)
        if len(text) <= _LINE_WIDTH or not isinstance(value, list | tuple | dict | set):
            return {"text/plain": text}, {}
    bundle: Bundle = _formatter().format(value, include=include, exclude=exclude)
    return bundle


def as_json(data: dict[str, Any], metadata: dict[str, Any]) -> str:
    # A widget's view would look for its model in the kernel, so its text is shown instead.
    data = {kind: value for kind, value in data.items() if kind != _WIDGET}
    if "text/plain" in data:
        data["text/plain"] = shortened(str(data["text/plain"]))
    bundle = json.dumps([data, metadata], default=_as_plain)
    if len(bundle) > _LARGEST_BUNDLE:
        notice = f"oarlock: a display of over {_LARGEST_BUNDLE >> 20} MiB was left out"
        return json.dumps([{"text/plain": notice}, {}])
    return bundle


def shortened(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:_LONGEST_TEXT]}... ({len(text) - _LONGEST_TEXT:,} more characters)"


def _as_plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"cannot display data that holds a {type(value).__name__}, which is not JSON")


@functools.cache
def _formatter() -> Any:
    from IPython.core.formatters import DisplayFormatter

    return DisplayFormatter()
