"""A worker's offers of finished turns. Those of one request share its blocks, and end together."""

from dataclasses import dataclass, field

from kvferry._core import Ticket
from kvferry._transceiver import Transceiver, Transfer
from kvferry.errors import Error
from kvferry.vllm._gates import Gates
from kvferry.vllm._layout import WorkerCache
from kvferry.vllm._messages import Hold
from kvferry.vllm._vllm import logger


@dataclass
class HeldOffers:
    transceiver: Transceiver
    cache: WorkerCache
    gates: Gates
    _offers: dict[str, dict[str, Transfer]] = field(default_factory=dict)  # By request, and then by transfer id.
    _requests: dict[str, str] = field(default_factory=dict)  # By transfer id.

    def __contains__(self, transfer_id: str) -> bool:
        return transfer_id in self._requests

    def start(self, hold: Hold) -> bool:
        """Whether anything is on offer. If not, the blocks are free."""
        offers, after = {}, self.gates.now()
        try:
            for job in hold.jobs:
                transfer_id = Ticket.parse(job.claim.ticket).id
                blocks = self.cache.blocks(job)
                offers[transfer_id] = self.transceiver.offer(transfer_id, blocks, after=after, lease=hold.lease)
                self._requests[transfer_id] = hold.request_id
        except Error as error:
            logger.warning("kvferry cannot keep request %r for its next turn: %s", hold.request_id, error)
        if offers:
            self._offers[hold.request_id] = offers
        return bool(offers)

    def drop(self, request_id: str) -> None:
        """Even during a fetch, since the engine's own requests need the blocks."""
        for offer in self._offers.get(request_id, {}).values():
            offer.cancel()

    def ended(self, transfer_id: str) -> set[str]:
        """The request, if this was the last of its offers."""
        request_id = self._requests.pop(transfer_id)
        offers = self._offers[request_id]
        del offers[transfer_id]
        for offer in offers.values():
            offer.release()
        if offers:
            return set()
        del self._offers[request_id]
        return {request_id}
