"""The command that lets workers go on after a loss."""

from orts_worker.cli.options import with_settings
from orts_worker.cli.session import Yes, confirm
from orts_worker.stream.settings import Settings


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
