"""Draw the mean reward of each step from the logs that `train.py` saved. It needs matplotlib.

python example_training/draw_curve.py curve.svg trained
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("picture", type=Path)
parser.add_argument("runs", nargs="+", type=Path, help="each run's --output folder")
options = parser.parse_args()

figure, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
for run in options.runs:
    log = json.loads((run / "trainer_state.json").read_text())["log_history"]
    rewards = [entry["reward"] for entry in log if "reward" in entry]
    axes.plot(rewards, marker="o", markersize=4, label=run.name, clip_on=False)
axes.set(xlabel="Policy step (updates before the episodes)", ylabel="Mean reward", ylim=(0, 1))
axes.xaxis.get_major_locator().set_params(integer=True)
axes.spines[["top", "right"]].set_visible(False)
axes.grid(axis="y", alpha=0.3)
axes.legend(frameon=False)
figure.savefig(options.picture, dpi=130)
