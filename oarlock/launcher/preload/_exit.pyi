def mark() -> None:
    """Mark the present end of the C library's list of exit handlers, which run in reverse."""

def stop_at_mark() -> None:
    """Have `exit` run only the handlers that came after the mark, and flush C's streams."""

def flush_streams() -> None:
    """Flush C's streams, as `exit` would. The process must end right afterwards."""

def unfreeze(item: object, /) -> None:
    """Do for one object what `gc.unfreeze` does for all."""

def hide_globals(module: object, /) -> None:
    """Give a module an empty dictionary, so that Python never empties or frees its real one."""

def acts_at_its_end(item: object, /) -> bool:
    """Say whether an object has a finaliser, or is a weak reference with a callback."""

def libraries() -> list[str]:
    """Return the paths of the loaded shared libraries. That of the program itself is empty."""
