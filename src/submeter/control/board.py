"""Each cluster's status. The leader posts it, and every gateway routes by it."""

import platform
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

import msgspec
from msgspec import Struct

from submeter.control.fleet import Fleet
from submeter.control.replica import Duty
from submeter.core.catalog import Catalog
from submeter.core.fleet import Topic
from submeter.core.records import Cluster, Model
from submeter.core.status import ClusterStatus, ReplicaStatus, State

_STARTING = ReplicaStatus(State.STARTING, "A replica is about to start.")


class Post(Struct):
    status: ClusterStatus
    gateway: str
    host: str | None
    """Set if the replicas are that gateway's own processes."""


class Board:
    def __init__(self, catalog: Catalog, fleet: Fleet, show: Callable[[Cluster, ClusterStatus], None]) -> None:
        self._catalog, self._fleet, self._show = catalog, fleet, show
        self._posts: dict[str, Post] = {}
        self._shown: dict[str, tuple[Cluster, ClusterStatus]] = {}
        self.firsthand = False
        """This gateway's own reconciler tells it."""

    async def read(self) -> Mapping[str, ClusterStatus]:
        """Takes in all that was posted, and returns the clusters that have replicas."""
        bodies = await self._fleet.notices.read(Topic.CLUSTER)
        self._posts = {name: msgspec.json.decode(body, type=Post) for name, body in bodies.items()}
        self.refresh()
        return {name: post.status for name, post in self._posts.items() if post.status != ClusterStatus()}

    async def hear(self, cluster_id: str, body: bytes) -> None:
        self._posts[cluster_id] = msgspec.json.decode(body, type=Post)
        if not self.firsthand and (cluster := self._catalog.with_id(Cluster, cluster_id)):
            self.show(cluster, self._status(cluster, self._edition))

    def refresh(self) -> None:
        """For when records or gateways have changed."""
        if self.firsthand:
            return
        edition_of = cache(self._edition)  # Many clusters have one model.
        for cluster in self._catalog.all(Cluster):
            self.show(cluster, self._status(cluster, edition_of))
        for gone, _ in [shown for name, shown in self._shown.items() if not self._catalog.with_id(Cluster, name)]:
            self.show(gone.model_copy(update={"throughput": None}), ClusterStatus())

    def show(self, cluster: Cluster, status: ClusterStatus) -> None:
        if self._shown.get(cluster.id) != (cluster, status):
            self._shown[cluster.id] = cluster, status
            self._show(cluster, status)
        if not self._catalog.with_id(Cluster, cluster.id):
            del self._shown[cluster.id]

    def _edition(self, model: str) -> str:
        return Duty(self._catalog.get(Model, model), None, True).edition

    def _status(self, cluster: Cluster, edition_of: Callable[[str], str]) -> ClusterStatus:
        if not (post := self._posts.get(cluster.id)) or not post.status.replicas:
            fewest, _ = cluster.bounds(self._catalog.get(Model, cluster.model))
            return ClusterStatus((_STARTING,) * fewest, post.status.retiring if post else ())
        edition = edition_of(cluster.model)
        return replace(post.status, replicas=tuple(self._seen(each, post, edition) for each in post.status.replicas))

    def _seen(self, replica: ReplicaStatus, post: Post, edition: str) -> ReplicaStatus:
        """A post and the records may be a moment apart, and no request must go to the wrong model meanwhile."""
        if replica.edition != edition:
            return _STARTING
        if post.host is None or (replica.address and replica.address.engine == "remote"):
            return replica
        if post.gateway not in self._fleet.members:
            return _STARTING
        if post.host != platform.node():
            reason = f"It runs on {post.host}, which this gateway cannot reach. Give every gateway --ray-address."
            return replace(replica, state=State.FAILED, reason=reason, address=None)
        return replica
