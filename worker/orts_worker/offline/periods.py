"""How the rows of a file are placed in time."""

from typing import Literal

from orts_worker.messages.formats import EARLIEST

Clock = Literal["dated", "numbered", "none"]
# Numbered periods are laid out as days from this time, which also stands in where a file has none.
ORIGIN = EARLIEST
