"""Text that does not print."""

_HIDDEN = "<secret>"


class Secret(str):
    """Libraries take it as the text that it is. Printing it, formatting it or logging it hides it."""

    __slots__ = ()

    def __repr__(self) -> str:
        return _HIDDEN

    def __str__(self) -> str:
        return _HIDDEN

    def __format__(self, _: str) -> str:
        return _HIDDEN
