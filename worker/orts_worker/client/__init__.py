"""For services that route traffic: follow the allocations, assign units, report exposures."""

from orts_worker.client.assignment import assign
from orts_worker.client.exposures import exposure
from orts_worker.client.subscriber import Routing, Subscriber

__all__ = ["Routing", "Subscriber", "assign", "exposure"]
