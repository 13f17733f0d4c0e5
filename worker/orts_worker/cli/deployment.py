"""The commands that run a deployment and declare its experiments."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from orts_worker.cli.options import with_settings
from orts_worker.cli.session import By, Key, Reason, Yes, author, confirm, in_deployment, tell, tell_no_worker
from orts_worker.messages.phrases import listed
from orts_worker.stream.settings import Settings

if TYPE_CHECKING:
    from orts_worker.stream.deployment.control import Control


@with_settings
def run(settings: Settings) -> None:
    """Run a worker. Start more to scale out.

    Example: orts-worker run --kafka-brokers kafka:9092 --event-topics exposures,orders
    """
    from orts_worker.stream.app import run_worker
    from orts_worker.stream.logs import configure_worker_logs

    configure_worker_logs()
    run_worker(settings)


@with_settings
def apply(
    settings: Settings,
    file: Annotated[Path, Argument(metavar="FILE", help="The experiments, in YAML.", show_default=False)],
    dry_run: Annotated[bool, Option("--dry-run", help="Show the difference, and change nothing.")] = False,
    by: By = None,
    reason: Reason = None,
) -> None:
    """Declare or change the experiments in a file. Others are left alone.

    Example: orts-worker apply experiments.yaml --dry-run
    """
    from orts_worker.messages.experiments_file import load_experiments
    from orts_worker.stream.clients.topics import check_event_topics
    from orts_worker.stream.deployment.declaring import changed, declare, plan, started_earlier
    from orts_worker.views.findings import backfill_command

    definitions = load_experiments(file)

    async def work(control: "Control") -> None:
        check_event_topics(settings, control.partitions)
        planned = await plan(control, definitions)
        behind = started_earlier(control, changed(planned))
        published = dry_run or await declare(control, changed(planned))
        for key, (_, changes) in planned.items():
            print(f"{key}: {'; '.join(changes) or 'unchanged'}")
        for key, starts in behind.items():
            tell(
                f"{key} starts in the past. To count events that the workers have already read: "
                + backfill_command(key, starts)
            )
        if dry_run:
            tell("A dry run: nothing was changed.")
        elif not published:
            tell_no_worker()

    in_deployment(settings, work, create=not dry_run, author=author(by, reason))


@with_settings
def status(
    settings: Settings,
    key: Annotated[str | None, Argument(metavar="KEY", help="One experiment, in full.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one allocation message per line.")] = False,
    details: Annotated[
        bool, Option("--details", help="Add the contrasts, and how they and the level move.")
    ] = False,
) -> None:
    """Show where the traffic goes, and why.

    Example: orts-worker status checkout-button
    """
    from orts_worker.cli.status import MOST_IN_FULL, print_allocations, print_findings

    async def work(control: "Control") -> None:
        if key is not None:
            control.declaration(key)
        keys = list(control.declared) if key is None else [key]
        allocations = await control.allocations(keys)
        print_allocations(allocations.values(), as_json, details)
        if allocations and not as_json:
            from orts_worker.stream.doctor.causes import first_look

            print_findings(await first_look(control, keys if len(keys) <= MOST_IN_FULL else [], allocations))
        if not keys:
            tell(f"{settings.name} has no experiments yet. Declare some: orts-worker apply FILE")
        elif not allocations and (wrong := await control.wrong_redis()):
            tell(f"Nothing to show: {wrong}.")
        elif waiting := [key for key in keys if key not in allocations]:
            tell(f"Declared, but no worker has taken it up yet: {listed(waiting, 20, str)}")
        elif not all([await control.stores[shard].has_owner() for shard in set(map(control.shard_of, keys))]):
            tell("No worker is running, so these are the last figures that one published.")

    in_deployment(settings, work)


@with_settings
def history(
    settings: Settings,
    key: Key,
    as_json: Annotated[bool, Option("--json", help="Print one change per line.")] = False,
) -> None:
    """Show every change to an experiment, with who made it and why. It outlasts `remove`.

    Example: orts-worker history checkout-button
    """
    from orts_worker.cli.status import print_history

    async def work(control: "Control") -> None:
        if not (changes := await control.history(key)):
            control.declaration(key)
            tell(f"Declared, but no worker has taken it up yet: {key}")
        print_history(changes, as_json)

    in_deployment(settings, work)


@with_settings
def remove(settings: Settings, key: Key, yes: Yes = False, by: By = None, reason: Reason = None) -> None:
    """Remove an experiment and all its state. Its audit messages and its history stay.

    Example: orts-worker remove checkout-button
    """
    from orts_worker.stream.deployment.declaring import declare

    async def work(control: "Control") -> None:
        control.declaration(key)
        confirm(f"Remove {key} and all that it has learnt?", yes)
        published = await declare(control, {key: None})
        print(f"{key}: removed")
        if not published:
            tell_no_worker()

    in_deployment(settings, work, author=author(by, reason))


@with_settings
def serve(settings: Settings) -> None:
    """Give arms over OFREP and produce their exposures. It holds no shards, so run workers too.

    Example: orts-worker serve --http 0.0.0.0:8016 --serve-token-file token.txt
    """
    from orts_worker.stream.logs import configure_worker_logs
    from orts_worker.stream.serving.app import run_server

    configure_worker_logs()
    run_server(settings)
