"""For services that route traffic: follow the allocations, assign units, send exposures."""

from orts_worker.client.assignment import assign, shares_for
from orts_worker.client.routing import Routing, exposure
from orts_worker.client.subscriber import Subscriber

__all__ = ["Routing", "Subscriber", "assign", "exposure", "shares_for"]
