"""A driver and its actor that both count aloud, until a signal says how to end."""

import signal
import sys
import time

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

ray.init()
here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
codes = []
signal.signal(signal.SIGUSR1, lambda *_: codes.append(0))
signal.signal(signal.SIGUSR2, lambda *_: codes.append(3))


@ray.remote(num_cpus=0, scheduling_strategy=here)
class Echo:
    def say(self, number):
        print(f"actor says {number}.")


echo, number = Echo.remote(), 0
while not codes:
    number += 1
    ray.get(echo.say.remote(number))
    print(f"driver says {number}. é\n", end="", flush=True)
    time.sleep(0.25)
print(f"driver ends at {number}.\n", end="", flush=True)
sys.exit(codes[0])
