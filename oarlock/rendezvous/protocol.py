"""Turns typed messages into bytes and back, and checks all that arrives against its type.

A message is a NamedTuple or a dataclass whose fields have type annotations. It travels as a
MessagePack list of its class's name and its fields, behind the protocol's version:

    encode(Add("steps", 1))  ->  [3, ["Add", "steps", 1]]

The receiver says which types it expects, so a message can never name a class or run code.
"""

import functools
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import msgpack

from oarlock.rendezvous import number_lists

VERSION = 3
MAX_MESSAGE = (16 << 20) + (64 << 10)  # The store's largest value fits, with its request.
MAX_JOINED = 512 << 20  # A message to the hub may have several pieces, and so many bytes in all.

_SCALARS = (types.NoneType, bool, int, float, str, bytes)
_NUMBER_LIST = 1  # This is the code of our one MessagePack extension.

# A reader checks one decoded value, and returns it as the type that was expected.
_Reader = Callable[[Any], Any]


class Refusal(ValueError):
    """A message cannot be accepted. A server sends the text back to the client, and carries on."""


class VersionMismatch(Refusal):
    """The other side runs another release of oarlock."""


def encode(message: object, compact: bool = False) -> bytes:
    """`compact` spends some time to shorten the fields that are long lists of integers."""
    as_plain = _as_compact if compact else _as_plain
    # Python keeps the bytes of a path or an argument that its locale cannot decode as surrogates.
    # They must arrive as those same surrogates, even if the bytes happen to be valid UTF-8.
    data = msgpack.packb(
        [VERSION, message], default=as_plain, strict_types=True, unicode_errors="surrogatepass"
    )
    return bytes(data)


def decode(data: bytes, expected: Any) -> Any:
    """Return the message in `data`. `expected` is its type, or a union of the types allowed."""
    try:
        fields = msgpack.unpackb(
            data, strict_map_key=False, unicode_errors="surrogatepass", ext_hook=_read_extension
        )
    except (ValueError, TypeError, msgpack.UnpackException):
        raise _malformed() from None
    if not isinstance(fields, list) or len(fields) < 2:
        raise _malformed()
    if fields[0] != VERSION:
        raise VersionMismatch(
            f"one side speaks version {fields[0]!r} of oarlock's protocol and the other {VERSION}; "
            "install the same release of oarlock everywhere"
        )
    return convert(fields[1], expected)


def convert(value: Any, expected: Any) -> Any:
    """Check and convert a value that arrived in a field of type Any, once its type is known."""
    return _reader(expected)(value)


def frame(message: object) -> bytes:
    """Encode a message for a stream, where its length must come first."""
    data = encode(message)
    return len(data).to_bytes(8, "big") + data


class FrameReader:
    """Collects the bytes of a stream, and cuts them into the messages that `frame` made."""

    def __init__(self, expected: Any) -> None:
        self._expected = expected
        self._unread = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """Return the messages that `data` completes."""
        self._unread += data
        messages = []
        while len(self._unread) >= 8:
            end = 8 + int.from_bytes(self._unread[:8], "big")
            if len(self._unread) < end:
                break
            messages.append(decode(bytes(self._unread[8:end]), self._expected))
            del self._unread[:end]
        return messages


def _as_plain(value: Any) -> Any:
    """Stand in for a value whose exact type MessagePack does not know."""
    kind = type(value)
    if _is_message(kind):
        return [kind.__name__, *(getattr(value, name) for name in _field_names(kind))]
    if isinstance(value, tuple | range):
        return list(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, float):
        return float(value)
    if hasattr(value, "__index__"):  # This covers NumPy's integers, and enums such as signals.
        return int(value)
    raise TypeError(f"a message cannot carry {value!r:.80}")


def _as_compact(value: Any) -> Any:
    plain = _as_plain(value)
    if _is_message(type(value)):
        for index, field in enumerate(plain):
            if number_lists.is_worth_packing(field):
                plain[index] = msgpack.ExtType(_NUMBER_LIST, number_lists.pack(field))
    return plain


def _read_extension(code: int, data: bytes) -> Any:
    if code != _NUMBER_LIST:
        raise _malformed()
    return number_lists.unpack(data)


def _is_message(kind: Any) -> bool:
    return hasattr(kind, "_fields") or hasattr(kind, "__dataclass_fields__")


def _field_names(kind: Any) -> Sequence[str]:
    if hasattr(kind, "__dataclass_fields__"):
        return list(kind.__dataclass_fields__)
    return list(kind._fields)


def _malformed() -> Refusal:
    return Refusal("the message is not in oarlock's protocol")


@functools.cache
def _reader(expected: Any) -> _Reader:
    """Build the reader for a type annotation. Each is built once, when it is first needed."""
    origin = typing.get_origin(expected)
    arguments = typing.get_args(expected)
    if expected is Any:
        return lambda value: value
    if expected is None:
        return _scalar_reader(types.NoneType)
    if origin is Literal:
        return _literal_reader(arguments)
    if origin in (typing.Union, types.UnionType):
        return _union_reader(arguments)
    if origin in (list, Sequence):
        return _list_reader(arguments[0])
    if origin is tuple and arguments[-1] is Ellipsis:
        read_list = _list_reader(arguments[0])
        return lambda value: tuple(read_list(value))
    if origin is tuple:
        return _tuple_reader(arguments)
    if origin in (dict, Mapping):
        return _dict_reader(*arguments)
    if _is_message(expected):
        return _message_reader(expected)
    if expected in _SCALARS:
        return _scalar_reader(expected)
    raise TypeError(f"a message cannot have a field of type {expected}")


def _scalar_reader(kind: type) -> _Reader:
    def read(value: Any) -> Any:
        # As in Python's own typing, an integer is accepted where a float is expected.
        if type(value) is kind or (kind is float and type(value) is int):
            return value
        raise _malformed()

    return read


def _literal_reader(choices: tuple[Any, ...]) -> _Reader:
    def read(value: Any) -> Any:
        if value not in choices:
            raise _malformed()
        return value

    return read


def _union_reader(options: tuple[Any, ...]) -> _Reader:
    messages = {option.__name__: option for option in options if _is_message(option)}
    others = [option for option in options if not _is_message(option)]
    scalars = {option for option in others if option in _SCALARS}

    def read(value: Any) -> Any:
        if type(value) in scalars:  # Trying each option in turn would be slow.
            return value
        has_name = type(value) is list and value and type(value[0]) is str
        if has_name and value[0] in messages:
            return _reader(messages[value[0]])(value)
        for option in others:
            try:
                return _reader(option)(value)
            except Refusal:
                continue
        raise _malformed()

    return read


def _list_reader(item: Any) -> _Reader:
    read_item = _reader(item)
    options = [item]
    if typing.get_origin(item) in (typing.Union, types.UnionType):
        options = list(typing.get_args(item))
    scalars = {option for option in options if option in _SCALARS}

    def read(value: Any) -> list[Any]:
        if type(value) is not list:
            raise _malformed()
        if scalars and set(map(type, value)) <= scalars:
            return list(value)  # This is many times as quick, for lists of all ranks or hosts.
        return list(map(read_item, value))

    return read


def _tuple_reader(items: Sequence[Any]) -> _Reader:
    readers = [_reader(item) for item in items]

    def read(value: Any) -> tuple[Any, ...]:
        if type(value) is not list or len(value) != len(readers):
            raise _malformed()
        return tuple([read_item(item) for read_item, item in zip(readers, value, strict=True)])

    return read


def _dict_reader(key: Any, item: Any) -> _Reader:
    read_key = _reader(key)
    read_item = _reader(item)

    def read(value: Any) -> dict[Any, Any]:
        if type(value) is not dict:
            raise _malformed()
        return {read_key(name): read_item(each) for name, each in value.items()}

    return read


def _message_reader(kind: Any) -> _Reader:
    annotations = typing.get_type_hints(kind)
    read_fields = _tuple_reader([annotations[name] for name in _field_names(kind)])

    def read(value: Any) -> Any:
        if type(value) is not list or value[:1] != [kind.__name__]:
            raise _malformed()
        return kind(*read_fields(value[1:]))

    return read
