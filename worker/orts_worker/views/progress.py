"""Why an experiment's shares are where they are, and when its next batch closes."""

from collections.abc import Iterator

from orts_worker.counting.watermark import Watermark
from orts_worker.messages.definitions import Definition
from orts_worker.messages.outputs import Allocation
from orts_worker.messages.phrases import counted
from orts_worker.messages.times import MINUTE
from orts_worker.views.findings import Finding
from orts_worker.views.formats import about, moment, quoted, share
from orts_worker.views.tables import counts_of, is_live

_NEARLY_EVEN = 0.05
_MOST_NAMED = 10
# Healthy partitions differ by some seconds, so one is always the last to pass a deadline.
_USUAL_SKEW = MINUTE


def next_close(due: int, waiting: int, watermark: Watermark) -> Finding:
    text = f"Open batches hold {counted(waiting, 'unit')}. "
    text += f"The first closes when event time reaches {moment(due)}"
    if watermark.time is not None and due > watermark.time:
        text += f", in {about(due - watermark.time)}"
    text += " (its start + batch + window + grace)."
    if watermark.holder and (watermark.front or 0) > due + _USUAL_SKEW:
        topic, partition = watermark.holder
        return Finding("warning", f"{text} Events are past that, but {topic} partition {partition} is not.")
    return Finding("note", text)


def why_these_shares(definition: Definition, allocation: Allocation) -> Iterator[Finding]:
    live = [arm for arm in allocation.shares if is_live(allocation, arm)]
    pinned = {arm for arm, limit in allocation.limits.items() if limit.min == limit.max}
    kept = 1 - (allocation.checks.wasted_traffic or 0)
    useful = {arm: round(counts_of(allocation, arm).exposures * kept) for arm in live}
    if len(live) == 1:
        yield Finding("note", f"{quoted(live[0])} is the only live arm, so it gets all the traffic.")
    elif pinned.issuperset(live):
        yield Finding("note", "Its `shares` are pinned, as in a classic A/B test.")
    elif not definition.effective_aggressiveness or definition.least_share * len(live) > 1 - _NEARLY_EVEN:
        yield Finding("note", "Its `aggressiveness` or its `floor` keeps the shares even.")
    elif not (allocation.batches.fitted or allocation.provisional):
        steers = definition.provisional and definition.input == "events"
        first = "period with a conversion has ended" if steers else "batch has closed and been fitted"
        yield Finding("note", f"The shares stay even until the first {first}.")
    elif cold := [arm for arm in live if useful[arm] < definition.warmup]:
        counts = ", ".join(f"{quoted(arm)} (about {useful[arm]:,} so far)" for arm in cold[:_MOST_NAMED])
        yield Finding(
            "note",
            f"An arm keeps an even share until {definition.warmup:,} of its exposures are in batches "
            f"that compared arms (`warmup`): {counts}.",
        )
    elif allocation.segments:
        yield Finding("ok", "It gives each segment shares of its own.")
    elif max(abs(allocation.shares[arm] * len(live) - 1) for arm in live) < _NEARLY_EVEN:
        ramping = allocation.batches.fitted < definition.ramp
        cause = "`ramp` holds them back for now" if ramping else "the arms look alike so far"
        yield Finding("ok", f"It is learning. The shares are near even because {cause}.")
    else:
        leader = max(live, key=allocation.shares.__getitem__)
        yield Finding(
            "ok", f"It is moving: {quoted(leader)} gets {share(allocation.shares[leader])} of the traffic."
        )
