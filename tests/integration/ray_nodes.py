"""Keeps two local Ray nodes up, and says where the cluster is and which process is the second node."""

import signal

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    cluster = Cluster()
    for _ in range(2):
        node = cluster.add_node(num_cpus=1, include_dashboard=False)
    print("ready", cluster.address, node.all_processes["raylet"][0].process.pid, flush=True)
    signal.pause()
