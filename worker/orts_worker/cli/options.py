"""The settings, each a flag and an environment variable."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Annotated, Any, NamedTuple

from typer import Option

from orts_worker.cli import kinds
from orts_worker.cli.kinds import DURATION, FILE, LIST, NAME, NUMBER, PASSWORD, SECRET_FILE, SECRET_URL, Kind
from orts_worker.messages.errors import InvalidInput
from orts_worker.stream.access import MECHANISMS, PROTOCOLS, variable
from orts_worker.stream.settings import Settings

Command = Callable[..., None]
_Table = dict[str, tuple[Kind, str]]


def _tls(server: str) -> _Table:
    return {
        f"{server}_ca_file": (FILE, "The authorities to trust."),
        f"{server}_cert_file": (FILE, "A client certificate."),
        f"{server}_key_file": (FILE, "Its private key."),
        f"{server}_key_password": (PASSWORD, "The key's password."),
        f"{server}_check_hostname": (kinds.SWITCH, "Verify host names."),
    }


_DEPLOYMENT: _Table = {
    "kafka_brokers": (LIST, "Kafka's bootstrap servers."),
    "redis_url": (SECRET_URL, "Where the state is kept."),
    "name": (NAME, "The prefix of every topic, consumer group and Redis key."),
    "event_topics": (LIST, "The topics that carry events. By default, <name>.events."),
    "event_format": (Kind("FORMAT"), "native, segment, posthog, a mapping file, or TOPIC=FORMAT,..."),
    "schema_registry_url": (SECRET_URL, "For Avro and JSON Schema events."),
    "shards": (NUMBER, "The shard log's partitions, when it is created."),
    "replicas": (NUMBER, "Of each topic, when it is created. By default 3, or all brokers if fewer."),
    "log_retention": (DURATION, "How long the shard log is kept, when it is created."),
}
_WORKER: _Table = {
    "http": (Kind("HOST:PORT"), "Where to serve the probes, metrics and allocations."),
    "idle": (DURATION, "How long a partition may be silent, while others deliver, before time moves on."),
    "outage": (DURATION, "The same for a whole topic."),
    "session_timeout": (DURATION, "How long after a worker dies the others take over."),
}
_KAFKA: _Table = {
    "kafka_security_protocol": (kinds.choice(PROTOCOLS), f"{', '.join(PROTOCOLS)}."),
    **_tls("kafka"),
    "kafka_sasl_mechanism": (kinds.choice(MECHANISMS), f"{', '.join(MECHANISMS)}."),
    "kafka_username": (NAME, "For PLAIN and SCRAM."),
    "kafka_password": (PASSWORD, "The user's password."),
    "kafka_oauth_url": (Kind("URL"), "The token endpoint."),
    "kafka_oauth_client_id": (NAME, "The OAuth client."),
    "kafka_oauth_secret": (PASSWORD, "The client's secret."),
    "kafka_oauth_scope": (NAME, "The scope to ask for."),
    "kafka_oauth_token_file": (FILE, "A token, in place of a client."),
    "kafka_oauth_extensions": (kinds.PAIRS, "Sent with the token."),
}
_REDIS: _Table = {
    "redis_username": (NAME, "The ACL user."),
    "redis_password": (PASSWORD, "The user's password."),
    **_tls("redis"),
    "redis_sentinels": (LIST, "The sentinels' addresses."),
    "redis_sentinel_master": (NAME, "Their name for the master."),
    "redis_sentinel_username": (NAME, "The user at the sentinels."),
    "redis_sentinel_password": (PASSWORD, "That user's password."),
}


class _Flag(NamedTuple):
    setting: str
    kind: Kind
    meaning: str
    hidden: bool


def with_settings(command: Command) -> Command:
    """Replace the command's `settings` parameter by the flags that name a deployment."""
    return _with_flags(command, _DEPLOYMENT)


def with_worker_settings(command: Command) -> Command:
    return _with_flags(command, _DEPLOYMENT | _WORKER)


def _with_flags(command: Command, table: _Table) -> Command:
    flags = _flags(table | _KAFKA | _REDIS)

    @wraps(command)
    def with_flags(**arguments: Any) -> None:
        settings = _settings(flags, {name: text for name in flags if (text := arguments.pop(name))})
        try:
            command(settings=settings, **arguments)
        except Exception as error:
            from orts_worker.stream.clients.rights import refusal_in

            if refusal := refusal_in(error, settings):
                raise refusal from None
            raise

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in own] + [_parameter(*f) for f in flags.items()]
    with_flags.__dict__["__signature__"] = inspect.Signature(parameters)
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def _flags(table: _Table) -> dict[str, _Flag]:
    """A secret has a second flag, for a file. For a password the help shows only that one."""
    flags = {}
    for name, (kind, meaning) in table.items():
        flags[name] = _Flag(name, kind, meaning, hidden=kind is PASSWORD)
        if kind is SECRET_URL:
            flags[name] = flags[name]._replace(meaning=f"{meaning} Or {_option(name)}-file.")
        if kind in (PASSWORD, SECRET_URL):
            flags[f"{name}_file"] = _Flag(name, SECRET_FILE, meaning, hidden=kind is SECRET_URL)
    return flags


@cache
def _parameter(name: str, flag: _Flag) -> inspect.Parameter:
    default = getattr(Settings, name, None)
    option = Option(
        _option(name),
        envvar=variable(name),
        metavar=flag.kind.metavar,
        help=flag.meaning,
        hidden=flag.hidden,
        show_default=flag.kind.show(default) if default else False,
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[str | None, option]
    )


def _settings(flags: Mapping[str, _Flag], given: Mapping[str, str]) -> Settings:
    values: dict[str, Any] = {}
    for name, text in given.items():
        setting, kind, *_ = flags[name]
        if setting in values:
            raise InvalidInput(f"give {variable(setting)} or {variable(name)}, not both")
        try:
            values[setting] = kind.read(text if kind is PASSWORD else text.strip())
        except InvalidInput as error:
            raise InvalidInput(f"{_option(name)} ({variable(name)}): {error}") from None
    return Settings(**values)


def _option(name: str) -> str:
    return f"--{name.replace('_', '-')}"
