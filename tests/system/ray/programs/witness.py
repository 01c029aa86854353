"""A driver that says, again and again, what it and its actor and task still remember."""

import json
import os
import sys
import time

import ray

ray.init(namespace="witness")
HERE = {"num_cpus": 0, "resources": {sys.argv[1]: 1}}


@ray.remote(**HERE)
class Counter:
    count = 0
    task_pid = None

    def add(self):
        self.count += 1
        print(f"counted to {self.count}.")
        return self.count, os.getpid(), self.task_pid

    def note_task(self, pid):
        self.task_pid = pid


@ray.remote(**HERE, max_retries=0)
def long_task(counter):
    ray.get(counter.note_task.remote(os.getpid()))
    time.sleep(24 * 3600)


counter = Counter.options(name="counter", lifetime="detached").remote()
running = long_task.remote(counter)
for number in range(1, 10**9):
    began = time.time()
    # A new function goes through the GCS, and so does finding an actor by its name.
    assert ray.get(ray.remote(**HERE)(lambda n=number: n).remote()) == number
    found = ray.get_actor("counter")
    count, actor_pid, task_pid = ray.get(found.add.remote())
    word = {
        "round": number,
        "began": began,
        "ended": time.time(),
        "count": count,
        "pids": [os.getpid(), actor_pid, task_pid],
        "task_running": not ray.wait([running], timeout=0)[0],
    }
    if task_pid:
        # In one write, since another thread prints the actor's output.
        print(json.dumps(word) + "\n", end="", flush=True)
    time.sleep(0.5)
