"""The `orts-worker` command. Each command imports what it needs when it runs, so that --help is quick."""

import io
import logging
import sys
from typing import Annotated

import typer

from orts_worker import __version__
from orts_worker.cli import backfill, backup, demo, deployment, doctor, files, simulate, steering
from orts_worker.cli.options import CommandFunction
from orts_worker.messages.errors import Failure
from orts_worker.stream.process import tune_for_command

app = typer.Typer(
    name="orts-worker",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    # Loading rich would add a third to the time of --help.
    rich_markup_mode=None,
    context_settings={"terminal_width": 110},
)


def _register(*commands: CommandFunction) -> None:
    for command in commands:
        app.command(command.__name__.rstrip("_"))(command)


_register(deployment.run, deployment.serve, deployment.apply, deployment.status, deployment.history)
_register(doctor.doctor, backfill.backfill, doctor.recover)
_register(demo.demo, demo.traffic, simulate.simulate)
_register(steering.disable, steering.enable, steering.exclude, steering.pause, steering.resume)
_register(steering.conclude, steering.close, steering.reset, deployment.remove)
_register(files.replay, files.send, files.report, backup.export, backup.import_)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"orts-worker {__version__}")
        raise typer.Exit


@app.callback()
def _overall(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Adaptive experiments on your own Kafka. Try `orts-worker demo`."""


def main() -> None:
    tune_for_command()
    # A failure reaches the user as one line of ours, not as the libraries' attempts.
    logging.getLogger().addHandler(silence := logging.NullHandler())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (Failure, OSError) as failure:
        if silence in logging.getLogger().handlers:
            print(f"error: {failure}", file=sys.stderr)
        else:
            # A worker has set up its log, and whatever reads that expects every line in its form.
            logging.getLogger(__name__).error("%s", failure)
        sys.exit(failure.exit_status if isinstance(failure, Failure) else 1)
