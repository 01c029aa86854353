"""Ray Train with no more than stock Ray needs to live through a lost worker."""

import tempfile
import time
from pathlib import Path

import placing
import ray
import ray.train
import ray.train.torch
import torch

ray.init()
note = placing.step_log()


def loop():
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 1))
    optimizer, first = torch.optim.SGD(model.parameters(), lr=0.01), 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            first, weights = torch.load(Path(folder, "state.pt"))
        model.load_state_dict(weights)
    for epoch in range(first, 10**6):
        # As in real training, a lost peer leaves the others waiting in an all-reduce.
        for _ in range(25):
            optimizer.zero_grad()
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            note(epoch)
            time.sleep(0.1)
        with tempfile.TemporaryDirectory() as folder:
            torch.save((epoch + 1, model.state_dict()), Path(folder, "state.pt"))
            is_first = ray.train.get_context().get_world_rank() == 0
            ray.train.report({}, ray.train.Checkpoint.from_directory(folder) if is_first else None)


placing.until_the_first_step(placing.leave_one_cpu_on_each())
ray.train.torch.TorchTrainer(
    loop,
    scaling_config=ray.train.ScalingConfig(num_workers=len(placing.HOSTS)),
    run_config=ray.train.RunConfig(
        storage_path=str(placing.FOLDER / "storage"),
        failure_config=ray.train.FailureConfig(max_failures=3),
    ),
).fit()
