"""The settings, each a flag and an environment variable."""

import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from functools import cache, wraps
from typing import Annotated, Any

from typer import Option

from orts_worker.connections.fields import Password, option, read_values, spelling, variable
from orts_worker.stream.settings import Settings

CommandFunction = Callable[..., None]


def with_settings(command: CommandFunction) -> CommandFunction:
    """Replace the command's `settings` parameter by the flags of the settings that it takes."""
    taken = [field for field in fields(Settings) if _is_for(command.__name__, field)]
    # The help lists the many security flags last.
    flags = [flag for field in sorted(taken, key=_is_security) for flag in _flags(field)]

    @wraps(command)
    def with_flags(**arguments: Any) -> None:
        settings = Settings(**read_values(Settings, {flag.name: arguments.pop(flag.name) for flag in flags}))
        try:
            command(settings=settings, **arguments)
        except Exception as error:
            from orts_worker.stream.clients.rights import refusal_in

            if refusal := refusal_in(error, settings):
                raise refusal from None
            raise

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in own] + flags
    with_flags.__dict__["__signature__"] = inspect.Signature(parameters)
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def _is_for(command: str, field: Field[Any]) -> bool:
    return command in field.metadata["commands"] or not field.metadata["commands"]


def _is_security(field: Field[Any]) -> bool:
    return field.name.startswith(("kafka_", "redis_")) and field.name not in ("kafka_brokers", "redis_url")


@cache
def _flags(field: Field[Any]) -> list[inspect.Parameter]:
    """A secret has a second flag, for a file. The help shows only that one for a password."""
    name, meaning, spelled = field.name, field.metadata["meaning"], spelling(field)
    default = spelled.show(field.default) if field.default else False
    own = {"metavar": spelled.metavar, "help": meaning, "show_default": default}
    if not spelled.secret:
        return [_flag(name, **own)]
    return [
        _flag(name, **own | {"help": f"{meaning} Or {option(name)}-file."}, hidden=field.type is Password),
        _flag(
            f"{name}_file",
            metavar="FILE",
            help=meaning,
            show_default=False,
            hidden=field.type is not Password,
        ),
    ]


def _flag(name: str, **shown: Any) -> inspect.Parameter:
    annotation = Annotated[str | None, Option(option(name), envvar=variable(name), **shown)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
