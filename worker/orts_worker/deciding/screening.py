"""What is taken out of a batch before a learner sees it."""

from msgspec import Struct

from orts_worker.deciding.actions import Exclude
from orts_worker.deciding.batch import Batch


class Screen(Struct):
    """Applies the exclusions and resets that are in force. Journals keep their batches as counted."""

    exclusions: list[Exclude] = []
    # What the reset of an arm takes out of the batches that were open then.
    mutes: list[Exclude] = []

    def screen(self, batch: Batch) -> Batch | None:
        """What is left of a batch, if anything."""
        if not self.exclusions and not self.mutes:
            return batch
        arms = {each.arm for each in (*self.exclusions, *self.mutes) if covers(each, batch)}
        return None if None in arms else batch.without(arms)

    def forget_until(self, time: int) -> None:
        self.exclusions = [each for each in self.exclusions if each.end > time]
        self.mutes = [each for each in self.mutes if each.end > time]


def covers(exclusion: Exclude, batch: Batch) -> bool:
    return exclusion.start <= batch.start < exclusion.end and exclusion.arm in (None, *batch.arms)
