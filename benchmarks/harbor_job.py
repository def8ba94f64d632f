"""harbor_job.py TASKS JOBS AT_ONCE: run the oracle through Harbor's Python API, and print the seconds.

`throughput.py` runs it with the Python of Harbor's own venv.
"""

import asyncio
import sys
import time
from pathlib import Path

from harbor.job import Job
from harbor.models.job.config import DatasetConfig, JobConfig
from harbor.models.trial.config import AgentConfig, EnvironmentConfig

#: Both settings are in Harbor's favour. With a network for each trial, Docker's address pools run out at
#: about 30 trials. Its containers ignore SIGTERM, so each would otherwise take 10 s to stop.
COMPOSE_OVERLAY = """\
services:
  main:
    network_mode: bridge
    stop_grace_period: 0s
"""


async def main(tasks: Path, jobs: Path, at_once: int) -> None:
    jobs.mkdir()
    overlay = jobs / "overlay.yaml"
    overlay.write_text(COMPOSE_OVERLAY)
    config = JobConfig(
        jobs_dir=jobs,
        datasets=[DatasetConfig(path=tasks)],
        agents=[AgentConfig(name="oracle")],
        environment=EnvironmentConfig(delete=False, extra_docker_compose=[overlay]),
        n_concurrent_trials=at_once,
        quiet=True,
    )
    start = time.perf_counter()
    job = await Job.create(config)
    await job.run()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])))
