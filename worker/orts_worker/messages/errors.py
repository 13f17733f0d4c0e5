"""Failures whose message is all that a user needs: the cause and the way forward."""


class Failure(Exception):
    """The work could not be done. A command exits with 1."""


class InvalidInput(Failure, ValueError):
    """The call or its input is wrong. A command exits with 2."""


class MissingExtra(Failure):
    def __init__(self, what: str, extra: str) -> None:
        super().__init__(f"{what} needs the `{extra}` extra: pip install 'orts-worker[{extra}]'")
