"""One cluster's queue. Tenants are served by weighted tokens served so far: the Virtual Token Counter."""

import asyncio
from collections import deque
from dataclasses import dataclass, field

from submeter.core.errors import RateLimited

MAX_WAITING_PER_TENANT = 256
MAX_WAITING = 4096
MAX_WAITING_TOKENS_PER_TENANT = 2**24


@dataclass(eq=False, slots=True)
class Ticket:
    tenant: str
    weight: float
    slots: int
    expected_tokens: int
    """Counted from admission until real tokens replace it, so that slots freed together are shared out too."""
    served_tokens: int = 0
    running: bool = False
    alone: bool = False
    """The tenant had nothing else here."""
    passed: bool = False
    """It started although the cluster was full."""
    turn: asyncio.Future[None] | None = None


@dataclass(slots=True)
class _Account:
    served: float
    promised: float = 0
    running: int = 0
    waiting: deque[Ticket] = field(default_factory=deque)


class FairQueue:
    """Tenants with nothing here pass the queue, up to half as many as there are slots, so no flood makes them wait."""

    def __init__(self, capacity: int, *, background: bool = False) -> None:
        """Nobody passes a background queue, and nobody is turned away: jobs bound what they put in it."""
        self._background = background
        self.running = 0
        self.waiting = 0
        self._capacity, self._passed = capacity, 0
        self._active: dict[str, _Account] = {}
        self._served_by_idle: dict[str, float] = {}
        self._floor = 0.0

    def resize(self, capacity: int) -> None:
        self._capacity = capacity
        self._admit()

    def enter(self, ticket: Ticket) -> None:
        """Starts the ticket, or gives it a `turn` to wait for. `leave` must follow, even after an error."""
        account = self._active.get(ticket.tenant)
        if account is None:
            ticket.alone = not self._background
            account = self._active[ticket.tenant] = _Account(self._served_by_idle.pop(ticket.tenant, 0))
        if not account.waiting:  # Time spent not waiting earns no credit.
            account.served = max(account.served, self._floor - account.promised)
        ticket.passed = self.running >= self._capacity and ticket.alone and self._passed < self._capacity // 2
        if self.running < self._capacity or ticket.passed:
            self._passed += ticket.passed
            self._start(ticket, account)
            return
        ticket.turn = asyncio.get_running_loop().create_future()
        account.waiting.append(ticket)
        self.waiting += 1
        if self._background:
            return
        tokens = sum(other.expected_tokens for other in account.waiting)
        if len(account.waiting) > MAX_WAITING_PER_TENANT or tokens > MAX_WAITING_TOKENS_PER_TENANT:
            self._turn_away(account)
        elif self.waiting > MAX_WAITING:
            self._turn_away(max(self._active.values(), key=lambda other: len(other.waiting)))

    def charge(self, ticket: Ticket, served_tokens: int) -> None:
        account = self._active[ticket.tenant]
        account.promised -= _promise(ticket)
        account.served += (served_tokens - ticket.served_tokens) / ticket.weight
        ticket.served_tokens = served_tokens
        account.promised += _promise(ticket)

    def leave(self, ticket: Ticket) -> None:
        if (account := self._active.get(ticket.tenant)) is None:
            return
        if ticket.running:
            self.running -= ticket.slots
            self._passed -= ticket.passed
            account.running -= 1
            account.promised -= _promise(ticket)
        elif ticket in account.waiting:
            account.waiting.remove(ticket)
            self.waiting -= 1
        if not account.running and not account.waiting:
            self._served_by_idle[ticket.tenant] = self._active.pop(ticket.tenant).served
        self._admit()

    def _admit(self) -> None:
        while self.waiting and self.running < self._capacity:
            backlogged = (account for account in self._active.values() if account.waiting)
            account = min(backlogged, key=lambda account: account.served + account.promised)
            ticket = account.waiting.popleft()
            self.waiting -= 1
            self._start(ticket, account)
            if ticket.turn and not ticket.turn.done():
                ticket.turn.set_result(None)

    def _start(self, ticket: Ticket, account: _Account) -> None:
        if not self.waiting or ticket.turn:  # One that passed the queue says nothing of where the queue stands.
            self._floor = account.served + account.promised
        ticket.running = True
        self.running += ticket.slots
        account.running += 1
        account.promised += _promise(ticket)

    def _turn_away(self, account: _Account) -> None:
        turn = account.waiting.pop().turn
        self.waiting -= 1
        if turn and not turn.done():
            message = "Your tenant has too many requests waiting for this model. Send fewer at once."
            turn.set_exception(RateLimited(message, code="queue_full", retry_after_s=1))


def _promise(ticket: Ticket) -> float:
    return max(ticket.expected_tokens - ticket.served_tokens, 0) / ticket.weight
