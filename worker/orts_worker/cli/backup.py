"""The commands that take an experiment's state out and put it back."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from orts_worker.cli.backfill import run_backfill
from orts_worker.cli.options import with_settings
from orts_worker.cli.output import Output, writer
from orts_worker.cli.session import By, Key, Reason, Yes, author, confirm, in_deployment, tell, tell_no_worker
from orts_worker.stream.settings import Settings

if TYPE_CHECKING:
    from orts_worker.stream.deployment.control import Control


@with_settings
def export(
    settings: Settings,
    key: Key,
    output: Output = None,
) -> None:
    """Write an experiment's whole state, to back it up or to move it.

    Example: orts-worker export checkout-button > checkout-button.orts
    """
    from orts_worker.engine.exports import export_blocks
    from orts_worker.stream.deployment.transfer import export_experiment

    write = writer(output, "the export")
    blocks = export_blocks(in_deployment(settings, partial(export_experiment, key=key)))
    if output is None:
        for block in blocks:
            write(block)
    else:
        with output.open("wb") as file:
            file.writelines(blocks)


@with_settings
def import_(
    settings: Settings,
    file: Annotated[Path, Argument(metavar="FILE", help="What `export` wrote.", exists=True, dir_okay=False)],
    yes: Yes = False,
    by: By = None,
    reason: Reason = None,
) -> None:
    """Bring in an exported experiment, in place of any with the same key, and count its events since.

    Example: orts-worker import checkout-button.orts
    """
    from orts_worker.engine.exports import read_export
    from orts_worker.stream.deployment.transfer import import_experiment
    from orts_worker.views.findings import backfill_command

    who = author(by, reason)
    with file.open("rb") as opened:
        exported = read_export(opened, str(file))
    key = exported.experiment

    async def work(control: "Control") -> None:
        replacing = ", in place of the one that is there" if key in control.declared else ""
        confirm(f"Import {key} into {settings.name}{replacing}?", yes)
        published, behind = await import_experiment(control, exported)
        print(f"{key}: imported")
        if not published:
            tell_no_worker()
        if behind and published:
            await run_backfill(control, key, exported.time)
        elif behind:
            tell(
                "It then closes no batch until you add the events that this deployment has already read: "
                + backfill_command(key, exported.time)
            )

    in_deployment(settings, work, create=True, author=who)
