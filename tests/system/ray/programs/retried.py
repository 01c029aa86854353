"""A task that never ends on the host where it starts, so it ends only once Ray has retried it."""

import socket
import sys
import time

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

HOST = sys.argv[1]
ray.init()
(node,) = (it["NodeID"] for it in ray.nodes() if it["Alive"] and HOST in it["Resources"])


@ray.remote(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True))
def task():
    if socket.gethostname() == HOST:
        print("task has begun", flush=True)
        time.sleep(24 * 3600)


ray.get(task.remote())
