import asyncio
from collections import Counter, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from submeter.gateway.fairness import MAX_WAITING_PER_TENANT, FairQueue, Ticket
from tests.support.site import eventually
from tests.support.upstream import words


def serve(queue, tickets, count):
    """Finishes the oldest running request `count` times, and sends another like it."""
    served = Counter()
    for _ in range(count):
        tickets.remove(ticket := next(ticket for ticket in tickets if ticket.running))
        queue.charge(ticket, ticket.expected_tokens)
        served[ticket.tenant] += ticket.expected_tokens
        queue.leave(ticket)
        tickets += send(queue, ticket.tenant, ticket.weight, ticket.expected_tokens, 1)
    return served


def send(queue, tenant, weight, tokens, count):
    tickets = deque(Ticket(tenant, weight, 1, tokens) for _ in range(count))
    for ticket in tickets:
        queue.enter(ticket)
    return tickets


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(1, 5), st.integers(50, 300)), min_size=2, max_size=4), st.integers(1, 16))
async def test_backlogged_tenants_get_tokens_by_weight(tenants, capacity):
    queue, tickets = FairQueue(capacity), deque()
    for name, (weight, tokens) in enumerate(tenants):
        tickets += send(queue, name, weight, tokens, 40)
    serve(queue, tickets, 400)
    served = serve(queue, tickets, 2000)
    shares = [served[name] / weight for name, (weight, _) in enumerate(tenants)]
    assert max(shares) <= 1.1 * min(shares)
    for ticket in tickets:
        queue.leave(ticket)
    assert (queue.running, queue.waiting) == (0, 0)


async def test_idle_time_earns_no_credit():
    queue = FairQueue(4)
    tickets = send(queue, "early", 1, 100, 20)
    serve(queue, tickets, 1000)
    tickets += send(queue, "late", 1, 100, 20)
    served = serve(queue, tickets, 200)
    assert served["late"] == pytest.approx(served["early"], rel=0.1)


async def test_a_flood_is_refused_and_another_tenant_goes_straight_through(site, upstream):
    await site.operator.ok("PATCH", "/admin/clusters/pool", {"concurrency": 4})
    flooder, other, gate = await site.tenant(), await site.tenant(), asyncio.Event()
    upstream.script = lambda body: [gate, *words(body)] if body["max_tokens"] == 1 else words(body)
    calls = [asyncio.create_task(flooder.chat(max_tokens=1)) for _ in range(4 + MAX_WAITING_PER_TENANT + 10)]
    await eventually(lambda: sum(call.done() for call in calls) == 10)
    assert {call.result().code for call in calls if call.done()} == {(429, "queue_full")}
    assert (await other.chat(max_tokens=2)).status == 200
    assert upstream.open == 4
    gate.set()
    await asyncio.gather(*calls)
    assert await flooder.quota() == (4 + MAX_WAITING_PER_TENANT, 0)
