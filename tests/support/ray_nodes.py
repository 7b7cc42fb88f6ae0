"""Starts a Ray node for each JSON line of options, the head first, and answers with its processes.

`ray start` joins no second node on loopback, so this uses the cluster that Ray provides for tests.
"""

import json
import os
import sys

from ray.cluster_utils import Cluster

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
cluster = Cluster()
for line in sys.stdin:
    node = cluster.add_node(**json.loads(line))
    pids = [each.process.pid for kind in node.all_processes.values() for each in kind]
    print(json.dumps({"address": cluster.address, "pids": pids}), file=answers, flush=True)
