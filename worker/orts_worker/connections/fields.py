"""Declares a setting as a dataclass field, from which its flag, variable, help and parser all follow."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from orts_worker.messages.errors import InvalidInput

_LONGEST_SECRET = 1 << 16


class Secret(str):
    """Text that libraries take as it is, and that printing, formatting or logging hides."""

    def __repr__(self, *_: object) -> str:
        return "<secret>"

    __str__ = __format__ = __repr__


class Spelling(NamedTuple):
    """Annotates a setting's type with how it is read from text, and shown in the help."""

    metavar: str
    read: Callable[[str], object] = str
    show: Callable[[Any], str] = str
    # A secret can also come from a file, whose setting has `_file` added to the name.
    secret: bool = False


def setting(meaning: str, default: object = None, *, needs: str = "", commands: str = "") -> Any:
    """Declare a setting. `needs` must be given with it, and only `commands` take it, if any are named."""
    declared = {"meaning": meaning, "needs": needs, "commands": commands.split()}
    return dataclasses.field(default=default, metadata=declared)


def spelling(field: dataclasses.Field[Any]) -> Spelling:
    found: Spelling = vars(field.type)["__metadata__"][0]
    return found


def variable(name: str) -> str:
    return f"ORTS_{name.upper()}"


def option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def read_values(settings: type[Any], given: Mapping[str, str | None]) -> dict[str, Any]:
    """The values of a dataclass's settings, from the text given for each name. Empty text is not given."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        name, spelled = field.name, spelling(field)
        text, file = given.get(name), spelled.secret and given.get(f"{name}_file")
        if text and file:
            raise InvalidInput(f"give {variable(name)} or {variable(name)}_FILE, not both")
        try:
            if file:
                values[name] = _secret_in(file.strip())
            elif text:
                values[name] = spelled.read(text if spelled.secret else text.strip())
        except (InvalidInput, OSError) as error:
            # A secret is easily put where its file's name belongs, so the name is not repeated.
            cause = f"cannot read the file: {error.strerror}" if isinstance(error, OSError) else error
            name += "_file" if file else ""
            raise InvalidInput(f"{option(name)} ({variable(name)}): {cause}") from None
    return values


def one_of(*choices: str) -> Spelling:
    def read(text: str) -> str:
        for choice in choices:
            if text.lower() == choice.lower():
                return choice
        raise InvalidInput(f"choose one of {', '.join(choices)}")

    return Spelling("|".join(choices), read)


def split_list(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def _is_true(text: str) -> bool:
    return one_of("true", "false").read(text) == "true"


def _readable(text: str) -> Path:
    Path(text).open().close()
    return Path(text)


def _secret_in(file: str) -> Secret:
    with Path(file).open(encoding="utf-8", errors="replace") as lines:
        text = lines.read(_LONGEST_SECRET + 1).rstrip("\n")
    if len(text) > _LONGEST_SECRET or not re.fullmatch("[^\n\ufffd]+", text):
        raise InvalidInput(f"{file} must hold one line of text")
    return Secret(text)


Name = Annotated[str | None, Spelling("NAME")]
File = Annotated[Path | None, Spelling("FILE", _readable)]
Password = Annotated[Secret | None, Spelling("TEXT", Secret, secret=True)]
Switch = Annotated[bool, Spelling("BOOL", _is_true, lambda on: str(on).lower())]
SECRET_URL = Spelling("URL", lambda text: Secret(text.strip()), secret=True)
