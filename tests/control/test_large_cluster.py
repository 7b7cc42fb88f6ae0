from submeter.control.reconciler import Reconciler
from tests.support.site import eventually


async def test_replicas_that_change_together_are_reported_together(site, monkeypatch):
    reports, publish = [], Reconciler._publish
    monkeypatch.setattr(Reconciler, "_publish", lambda *given: reports.append(publish(*given)))
    await site.operator.ok("PATCH", "/admin/clusters/pool", {"replicas": 100})

    async def all_ready():
        return (await site.cluster_is("ready"))["ready_replicas"] == 100

    await eventually(all_ready)
    assert len(reports) < 50
