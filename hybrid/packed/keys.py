"""Where the key of an encrypted file comes from. There is no default, and no message shows a key."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeAlias

from graph.errors import OptionError

if TYPE_CHECKING:
    import argparse

KEY_BYTES = 32
Key: TypeAlias = bytes | Callable[[], bytes]


def fetch(key: Key) -> bytes:
    given: object = key() if callable(key) else key
    if isinstance(given, bytes | bytearray | memoryview):
        if len(data := bytes(given)) == KEY_BYTES:
            return data
        found = f"{len(data)} bytes"
    else:
        found = type(given).__name__
    raise OptionError(f"key must be {KEY_BYTES} bytes, or a plain function that returns them, not {found}")


def _from_hex(text: str, problem: str) -> bytes:
    with suppress(ValueError):
        if len(key := bytes.fromhex(text.strip())) == KEY_BYTES:
            return key
    raise OptionError(problem)


def from_file(path: str | os.PathLike[str]) -> bytes:
    """The file holds the key's bytes, or its hexadecimal digits."""
    try:
        with open(path, "rb") as file:
            data = file.read(1024)
    except OSError as error:
        raise OptionError(f"cannot read the key file {path}: {error.strerror}") from None
    if len(data) == KEY_BYTES:
        return data
    problem = f"the key file {path} must hold {KEY_BYTES} bytes or {2 * KEY_BYTES} hexadecimal digits"
    return _from_hex(data.decode("utf-8-sig", errors="replace"), problem)


def from_environment(name: str) -> bytes:
    # The name is not repeated, since a slip of the shell puts the key itself in its place.
    if name not in os.environ:
        raise OptionError("the environment variable that should hold the key is not set")
    problem = f"the environment variable with the key must hold {2 * KEY_BYTES} hexadecimal digits"
    return _from_hex(os.environ[name], problem)


def add_key(parser: argparse.ArgumentParser) -> None:
    """No flag takes the key itself, since other users can see a command line."""
    add = parser.add_mutually_exclusive_group().add_argument
    add("--key_file", "--key-file", metavar="FILE", help="holds the key of a .hybrid file, raw or in hex")
    add("--key_env", "--key-env", metavar="NAME", help="the environment variable that holds it, in hex")


def key_of(args: argparse.Namespace) -> bytes | None:
    if args.key_file is not None:
        return from_file(args.key_file)
    return None if args.key_env is None else from_environment(args.key_env)
