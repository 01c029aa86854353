"""Ray Tune with no more than stock Ray needs to live through a lost trial."""

import tempfile
import time
from pathlib import Path

import placing
import ray
import ray.tune

ray.init()
note = placing.step_log()


def trial(config):
    first = 0
    if checkpoint := ray.tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            first = int(Path(folder, "epoch").read_text())
    for epoch in range(first, 10**6):
        note(epoch)
        time.sleep(0.5)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "epoch").write_text(str(epoch + 1))
            ray.tune.report({"epoch": epoch}, checkpoint=ray.tune.Checkpoint.from_directory(folder))


placing.until_the_first_step(placing.leave_one_cpu_on_each())
ray.tune.Tuner(
    trial,
    tune_config=ray.tune.TuneConfig(num_samples=len(placing.HOSTS)),
    run_config=ray.tune.RunConfig(
        storage_path=str(placing.FOLDER / "storage"),
        failure_config=ray.tune.FailureConfig(max_failures=3),
    ),
).fit()
