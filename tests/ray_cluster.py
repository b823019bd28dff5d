"""A two-node Ray cluster on loopback. Prints its address, and lives until standard input ends."""

import sys
from unittest.mock import patch

from ray._private.node import Node
from ray.cluster_utils import Cluster

if __name__ == "__main__":
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
    # Even with the dashboard and usage stats off, the API server asks cloud metadata servers where
    # it runs, and reports to Ray that the stats are off. Tasks do not need it.
    with patch.object(Node, "start_api_server"):
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        cluster.add_node(**node)
        print(cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()
