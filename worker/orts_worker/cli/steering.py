"""The commands that step into a running experiment. Each returns once its result is published."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from orts_worker.cli.options import with_settings
from orts_worker.cli.session import (
    Author,
    By,
    Key,
    Reason,
    Yes,
    author,
    confirm,
    in_deployment,
    parse_moment,
)
from orts_worker.deciding import actions
from orts_worker.stream.settings import Settings

if TYPE_CHECKING:
    from orts_worker.stream.deployment.control import Control

Arm = Annotated[str, Option("--arm", metavar="ARM", help="The arm.", show_default=False)]
OneArm = Annotated[str | None, Option("--arm", metavar="ARM", help="This arm alone.")]


@with_settings
def close(settings: Settings, key: Key, yes: Yes = False, by: By = None, reason: Reason = None) -> None:
    """Count all that has been produced so far, and close every open batch.

    Example: orts-worker close checkout-button
    """
    question = f"Close the open batches of {key}? Later conversions will not count."
    _send(settings, key, author(by, reason), actions.Close(), question, yes)


@with_settings
def disable(settings: Settings, key: Key, arm: Arm, by: By = None, reason: Reason = None) -> None:
    """Give an arm no traffic, at once. Its history stays.

    Example: orts-worker disable checkout-button --arm green
    """
    _send(settings, key, author(by, reason), actions.Disable(arm))


@with_settings
def enable(settings: Settings, key: Key, arm: Arm, by: By = None, reason: Reason = None) -> None:
    """Let a disabled or dropped arm have traffic again.

    Example: orts-worker enable checkout-button --arm green
    """
    _send(settings, key, author(by, reason), actions.Enable(arm))


@with_settings
def exclude(
    settings: Settings,
    key: Key,
    start: Annotated[str, Option("--from", metavar="TIME", help="Batches that start at this time or later,")],
    end: Annotated[
        str, Option("--to", metavar="TIME", help="and before this one. UTC unless it has a zone.")
    ],
    arm: OneArm = None,
    undo: Annotated[bool, Option("--undo", help="Take back the same exclusion.")] = False,
    by: By = None,
    reason: Reason = None,
) -> None:
    """Refit without some batches, such as those of a bad release. It holds for open batches too.

    Example: orts-worker exclude checkout-button --from 2027-01-04T10:00 --to 2027-01-04T12:00 --arm green
    """
    exclusion = actions.Exclude(parse_moment("--from", start), parse_moment("--to", end), arm)
    _send(settings, key, author(by, reason), actions.Include(exclusion) if undo else exclusion)


@with_settings
def pause(settings: Settings, key: Key, by: By = None, reason: Reason = None) -> None:
    """Hold the shares where they are. The experiment keeps learning.

    Example: orts-worker pause checkout-button
    """
    _send(settings, key, author(by, reason), actions.Pause())


@with_settings
def resume(settings: Settings, key: Key, by: By = None, reason: Reason = None) -> None:
    """Undo `pause` or `conclude`.

    Example: orts-worker resume checkout-button
    """
    _send(settings, key, author(by, reason), actions.Resume())


@with_settings
def conclude(
    settings: Settings,
    key: Key,
    winner: Annotated[str, Option(metavar="ARM", help="The arm that gets everything.", show_default=False)],
    by: By = None,
    reason: Reason = None,
) -> None:
    """Give all the traffic to one arm.

    Example: orts-worker conclude checkout-button --winner green
    """
    _send(settings, key, author(by, reason), actions.Conclude(winner))


@with_settings
def reset(
    settings: Settings, key: Key, arm: OneArm = None, yes: Yes = False, by: By = None, reason: Reason = None
) -> None:
    """Forget what was learnt and, without --arm, which units were counted.

    Example: orts-worker reset checkout-button --arm green
    """
    about = f"this arm of {key}" if arm else f"{key}, and which units it has counted"
    _send(
        settings, key, author(by, reason), actions.Reset(arm), f"Forget what was learnt about {about}?", yes
    )


def _send(
    settings: Settings,
    key: str,
    who: Author,
    action: actions.UserAction,
    question: str = "",
    yes: bool = True,
) -> None:
    """Send an action to the experiment's shard and print the reply. Without `yes`, ask `question` first."""

    async def work(control: "Control") -> None:
        control.declaration(key)
        confirm(question, yes)
        print(f"{key}: {await control.command(key, action)}", flush=True)

    in_deployment(settings, work, author=who)
