"""One row of a terminal: its characters, their styles, and how much room they take."""

import functools
import itertools
import re
import unicodedata

RESET = "\x1b[0m"
END_OF_LINK = "\x1b]8;;\x1b\\"
# This matches the escape sequences that only style text: colours and the like, and links.
STYLE = r"\x1b\[[0-9;:]*m|\x1b\]8;[^\x07\x1b\n]*(?:\x07|\x1b\\)"

_TAB_STOP = 8
# Each of these codes turns the listed attributes off. 38, 48 and 58 stand for the three colours.
_TURNS_OFF = {22: (1, 2), 23: (3,), 24: (4, 21), 25: (5, 6), 27: (7,), 28: (8,), 29: (9,)}
_TURNS_OFF |= {39: (38,), 49: (48,), 55: (53,), 59: (58,)}
_ATTRIBUTE = r"[345]8;5;\d*|[345]8;2;\d*;\d*;\d*|[\d:]+|(?<=[\[;])(?=[;m])"


class Row:
    """A row has a cell for each column. The further cells of a wide character or a tab are empty.

    A cell's style is the escape sequences that lead to it from the default style.
    """

    def __init__(self) -> None:
        self.cells: list[str] = []
        self.styles: list[str] = []
        self.is_frame = False  # The cursor has come back to it, so it is part of a display.
        self.first_frames: list[bytes] = []  # These are its first few texts, if it is a bar.
        self.logged: bytes | None = None  # This is the version that files were given last.

    def write(self, column: int, text: str, style: str) -> int:
        """Put text over the cells from this column on, and return the column after it."""
        cells = _cells_of(text, column)
        if column < len(self.cells):
            self.is_frame = True
        gap = column - len(self.cells)
        self.cells += " " * gap
        self.styles += [""] * gap
        end = column + len(cells)
        self.cells[column:end] = cells
        self.styles[column:end] = [style] * len(cells)
        while end < len(self.cells) and not self.cells[end]:  # Its character has been replaced.
            self.cells[end] = " "
            end += 1
        return column + len(cells)

    def delete(self, start: int, end: int | None = None) -> None:
        """Remove cells. Those after them move to the left."""
        if start < len(self.cells):
            self.is_frame = True
        del self.cells[start:end]
        del self.styles[start:end]

    def insert(self, column: int, count: int) -> None:
        """Insert spaces. The cells after them move to the right."""
        self.cells[column:column] = " " * count
        self.styles[column:column] = [""] * count

    def is_blank(self) -> bool:
        return not "".join(self.cells).strip() and not any(self.styles)

    def render(self, start: int = 0) -> bytes:
        """Return the bytes that draw the row from this column on, and leave no style in force."""
        parts = []
        for style, run in itertools.groupby(self.styles[start:]):
            end = start + len(list(run))
            parts += [style, "".join(self.cells[start:end]), _undo(style)]
            start = end
        return "".join(parts).encode(errors="surrogateescape")


def parse(line: bytes) -> Row:
    """Return the row that a line of text and styles draws."""
    row = Row()
    style = ""
    for index, part in enumerate(re.split(f"({STYLE})", line.decode(errors="surrogateescape"))):
        if index % 2:
            style = restyle(style, part)
        else:
            row.write(len(row.cells), part, style)
    return row


def plain(text: bytes) -> bytes:
    """Return text without its styles."""
    if b"\x1b" not in text:
        return text
    return re.sub(STYLE.encode(), b"", text)


def expand_tabs(lines: bytes) -> bytes:
    """Replace tabs with spaces, so that a tag in front of the lines will not upset columns."""
    if b"\t" not in lines:
        return lines
    if lines.isascii() and b"\x1b" not in lines:
        return lines.expandtabs(_TAB_STOP)
    expanded = []
    for line in lines.split(b"\n"):
        row = parse(line)
        for column, cell in enumerate(row.cells):
            if cell == "\t":
                row.cells[column] = " " * (_TAB_STOP - column % _TAB_STOP)
        expanded.append(row.render())
    return b"\n".join(expanded)


def wrap(line: bytes, width: int) -> list[bytes]:
    """Cut a line of text and styles into the rows that it takes on a terminal of this width."""
    if len(plain(line).decode(errors="replace")) * 2 <= width:
        return [line]
    whole = parse(line)
    pieces = []
    start = 0
    while len(whole.cells) - start > width:
        end = start + width
        if not whole.cells[end] and width > 1:  # A wide character goes to the next row whole.
            end -= 1
        piece = Row()
        piece.cells, piece.styles = whole.cells[start:end], whole.styles[start:end]
        pieces.append(piece.render())
        start = end
    if not pieces:
        return [line]
    return [*pieces, whole.render(start)]


@functools.lru_cache(maxsize=4096)
def restyle(style: str, sequence: str) -> str:
    """Return the style that is in force after one more sequence. The default style is empty."""
    attributes: dict[int, str] = {}
    link = ""
    for each in re.findall(STYLE, style + sequence):
        if each.startswith("\x1b]"):
            has_address = each.split(";", 2)[-1].strip("\x07\x1b\\")
            link = each if has_address else ""
            continue
        for attribute in re.findall(_ATTRIBUTE, each):
            _set_attribute(attributes, attribute)
    if not attributes:
        return link
    return f"\x1b[{';'.join(attributes.values())}m{link}"


def _set_attribute(attributes: dict[int, str], attribute: str) -> None:
    code = int(re.split("[;:]", attribute)[0][:9] or 0)
    if code == 0:
        attributes.clear()
    elif code in _TURNS_OFF:
        for other in _TURNS_OFF[code]:
            attributes.pop(other, None)
    elif 30 <= code <= 38 or 90 <= code <= 97:
        attributes[38] = attribute
    elif 40 <= code <= 48 or 100 <= code <= 107:
        attributes[48] = attribute
    elif code <= 58:
        attributes[code] = attribute


def _undo(style: str) -> str:
    if "\x1b]" in style:
        return END_OF_LINK + RESET
    if style:
        return RESET
    return ""


def _cells_of(text: str, column: int) -> list[str]:
    """Return the cells that text fills, if it starts in this column."""
    if text.isascii() and "\t" not in text:
        return list(text)
    cells: list[str] = []
    for character in text:
        if character == "\t":
            cells += ["\t"] + [""] * (_TAB_STOP - 1 - (column + len(cells)) % _TAB_STOP)
        elif cells and unicodedata.category(character) in ("Mn", "Me", "Cf"):
            # An accent takes no room. It joins the character before it.
            cells[-1 if cells[-1] or len(cells) == 1 else -2] += character
        elif unicodedata.east_asian_width(character) in "WF":
            cells += [character, ""]
        else:
            cells.append(character)
    return cells
