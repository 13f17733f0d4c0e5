"""The settings, each a flag and an environment variable."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, NamedTuple

from typer import Option

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.times import format_duration, parse_duration
from orts_worker.stream.settings import Settings

Command = Callable[..., None]


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def _whole_number(text: str) -> int:
    if not text.isdecimal():
        raise InvalidInput(f"{text!r} is not a whole number")
    return int(text)


class _Kind(NamedTuple):
    metavar: str
    read: Callable[[str], object] = str
    show: Callable[[Any], str] = str


_DURATION = _Kind("DURATION", parse_duration, format_duration)
_LIST = _Kind("A,B", _names, ",".join)

_DEPLOYMENT = {
    "kafka_brokers": (_LIST, "Kafka's bootstrap servers."),
    "redis_url": (_Kind("URL"), "Where the state is kept."),
    "name": (_Kind("NAME"), "The prefix of every topic, consumer group and Redis key."),
    "event_topics": (_LIST, "The topics that carry events. By default, <name>.events."),
    "event_format": (_Kind("FORMAT"), "native, segment, posthog, a mapping file, or TOPIC=FORMAT,..."),
    "schema_registry_url": (_Kind("URL"), "For Avro and JSON Schema events."),
    "shards": (_Kind("N", _whole_number), "The shard log's partitions, when it is created."),
    "log_retention": (_DURATION, "How long the shard log is kept, when it is created."),
}
_WORKER = {
    "http": (_Kind("HOST:PORT"), "Where to serve the probes, metrics and allocations."),
    "idle": (_DURATION, "How long a partition may be silent, while others deliver, before time moves on."),
    "outage": (_DURATION, "The same for a whole topic."),
    "session_timeout": (_DURATION, "How long after a worker dies the others take over."),
}


def with_settings(command: Command) -> Command:
    """Replace the command's `settings` parameter by the flags that name a deployment."""
    return _with_flags(command, _DEPLOYMENT)


def with_worker_settings(command: Command) -> Command:
    return _with_flags(command, _DEPLOYMENT | _WORKER)


def _with_flags(command: Command, flags: dict[str, tuple[_Kind, str]]) -> Command:
    @wraps(command)
    def with_flags(**arguments: Any) -> None:
        given = {name: text for name in flags if (text := arguments.pop(name))}
        command(
            settings=Settings(**{name: _read(name, flags[name][0], given[name]) for name in given}),
            **arguments,
        )

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in own] + [_flag(name, *flags[name]) for name in flags]
    with_flags.__dict__["__signature__"] = inspect.Signature(parameters)
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def _flag(name: str, kind: _Kind, meaning: str) -> inspect.Parameter:
    default = getattr(Settings, name)
    option = Option(
        f"--{name.replace('_', '-')}",
        envvar=f"ORTS_{name.upper()}",
        metavar=kind.metavar,
        help=meaning,
        show_default=kind.show(default) if default else False,
        rich_help_panel="Settings",
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[str | None, option]
    )


def _read(name: str, kind: _Kind, text: str) -> Any:
    try:
        return kind.read(text.strip())
    except InvalidInput as error:
        raise InvalidInput(f"--{name.replace('_', '-')} (ORTS_{name.upper()}): {error}") from None
