"""The commands that say what is wrong with a deployment, and let its workers go on after a loss."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit

from orts_worker.cli.options import with_settings
from orts_worker.cli.session import Yes, confirm
from orts_worker.stream.settings import Settings

if TYPE_CHECKING:
    from orts_worker.messages.outputs import Allocation

_COLOURS = {"ok": "green", "note": "cyan", "warning": "yellow", "problem": "bold red"}


@with_settings
def doctor(
    settings: Settings,
    key: Annotated[str | None, Argument(metavar="KEY", help="Explain only this experiment.")] = None,
) -> None:
    """Check the servers, the workers and the events, and say why an experiment has not moved.

    Example: orts-worker doctor checkout-button
    """
    import asyncio

    from rich.console import Console
    from rich.text import Text

    from orts_worker.stream.doctor.examination import examine
    from orts_worker.views.findings import Finding, findings
    from orts_worker.views.formats import printable
    from orts_worker.views.terminal import with_step
    from orts_worker.views.verdict import verdict

    console = Console(soft_wrap=True)
    levels: set[str] = set()

    def show(heading: str, found: list[Finding], allocation: "Allocation | None") -> None:
        if allocation:
            # The doctor has its own words for open batches and for an experiment that has only begun.
            found += findings(allocation, with_open=False)
            if (said := verdict(allocation)).stage not in ("waiting", "concluded"):
                found.append(
                    Finding("note", " ".join(filter(None, [said.headline, said.time_left])), said.step)
                )
        levels.update(each.level for each in found)
        lines = [
            Text.assemble((f"  {level:<8}", _COLOURS[level]), with_step(text, step, indent=12))
            for level, text, step in found
        ]
        console.print(Text("\n").join([Text(printable(heading), "bold"), *lines]))

    asyncio.run(examine(settings, key, show))
    if "problem" in levels:
        raise Exit(1)


@with_settings
def recover(settings: Settings, yes: Yes = False) -> None:
    """Show what stopped the workers and what going on will cost, then ask.

    Example: orts-worker recover
    """
    import asyncio

    from orts_worker.stream.deployment.control import open_control
    from orts_worker.stream.deployment.recovery import plan_recovery

    async def work() -> None:
        async with open_control(settings, create=True, check=False) as control:
            recovery = await plan_recovery(control)
            print("\n".join(recovery.findings) or "Nothing is lost or damaged.", flush=True)
            if recovery.findings:
                confirm("Go on like this?", yes)
                await recovery.carry_out()
                print("Done. Start the workers again.")

    asyncio.run(work())
