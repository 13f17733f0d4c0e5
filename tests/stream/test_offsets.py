from types import SimpleNamespace

from aiokafka import TopicPartition

from orts_worker.stream.deployment.offsets import OffsetCommitter

PARTITION = TopicPartition("events", 0)


async def test_a_report_that_is_acknowledged_during_a_commit_gets_a_commit_of_its_own():
    committer, committed = OffsetCommitter(), []

    async def commit(offsets):
        committed.append(offsets[PARTITION][0])
        committer.acknowledged = {PARTITION: 200}

    consumer = SimpleNamespace(commit=commit, epoch_before=lambda *_: 0)
    committer.acknowledged = {PARTITION: 100}
    for _ in range(3):
        await committer.save(consumer, now=True)
    assert committed == [100, 200]
