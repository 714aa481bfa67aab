"""Builds the elements of HTML and SVG. ElementTree escapes their text when it writes them."""

from xml.etree.ElementTree import Element, SubElement

WIDTH = 960
LEFT = 72  # Each plot's area lies between these two, so that all share one time axis.
RIGHT = 860


def add(parent: Element, tag: str, text: str = "", **attributes: str | float) -> Element:
    """Add a child. `stroke_width=2` stands for stroke-width, and `class_` for class."""
    element = SubElement(parent, tag)
    element.text = text
    for name, value in attributes.items():
        if not isinstance(value, str):
            value = f"{round(value, 2):g}"
        element.set(name.rstrip("_").replace("_", "-"), value)
    return element


def new_drawing(height: float, description: str) -> Element:
    attributes = {
        "viewBox": f"0 0 {WIDTH} {height:.0f}",
        "role": "img",
        "aria-label": description,
        # On a narrow screen the plots scroll, as their text would otherwise get too small to read.
        "style": "display: block; width: 100%; min-width: 720px; height: auto",
        "font-size": "12",
        "fill": "currentColor",
    }
    return Element("svg", attributes)


def add_label(svg: Element, x: float, y: float, text: str, anchor: str = "start") -> Element:
    """Add text whose middle is at the height `y`."""
    return add(svg, "text", text, x=x, y=y + 4, text_anchor=anchor, fill_opacity=0.8)


def add_rule(svg: Element, x1: float, y1: float, x2: float, y2: float) -> None:
    add(svg, "line", x1=x1, y1=y1, x2=x2, y2=y2, stroke="currentColor", stroke_opacity=0.15)
