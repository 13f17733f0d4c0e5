"""How often a shard checkpoints. The log can always be folded again, so most checkpoints can wait."""

# What a checkpoint and its allocations cost the worker and Redis, roughly.
_SECONDS_PER_EXPERIMENT, _SECONDS_PER_BYTE = 1e-3, 5e-9
# Checkpoints get about a tenth of the time.
_REST_PER_SECOND_SPENT = 9
_SHORTEST_REST_SECONDS, _LONGEST_REST_SECONDS = 5.0, 20.0
# `report` reads the checkpoint, so one that holds a result waits for twice this,
# and a little longer just before the next result.
_LONGEST_REST_BEFORE_A_RESULT = 2.5
_WAIT_FOR_A_RESULT = 2.0


class Cadence:
    """Says when one shard is due for a checkpoint that nobody is waiting for.

    Times are in seconds. The `load` is the sum of `cost` over all the worker's shards.
    """

    def __init__(self, now: float) -> None:
        self._checkpointed_at = now
        self._written_bytes = 0
        self._owes_a_result = False

    def cost(self, unsaved_experiments: int) -> float:
        """About how many seconds the next checkpoint will take."""
        return unsaved_experiments * _SECONDS_PER_EXPERIMENT + self._written_bytes * _SECONDS_PER_BYTE

    def is_due(self, now: float, load: float, *, with_a_result: bool, before_a_result: bool) -> bool:
        """The best time is just after a result, and the worst just before one."""
        rest = load * _REST_PER_SECOND_SPENT
        if with_a_result or self._owes_a_result:
            rest = min(rest, _LONGEST_REST_BEFORE_A_RESULT) * (1 if with_a_result else 2)
        else:
            rest = min(max(rest, _SHORTEST_REST_SECONDS), _LONGEST_REST_SECONDS)
        return now >= self._checkpointed_at + rest + _WAIT_FOR_A_RESULT * before_a_result

    def put_off(self) -> None:
        """Note that a result has gone out with no checkpoint."""
        self._owes_a_result = True

    def checkpointed(self, now: float, written_bytes: int) -> None:
        self._checkpointed_at, self._written_bytes = now, written_bytes
        self._owes_a_result = False
