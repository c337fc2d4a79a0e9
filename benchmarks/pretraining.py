"""Two short DINO runs on real H&E tiles.

One starts from random weights, as two CPU processes that are killed and started again. The other
starts from dino-vits16.

Run `python -m benchmarks.pretraining [FOLDER]` with HISTOMARK_DATA set. It exits with 1 if the loss
does not fall, the encoder collapses, or the second start does not go on from the checkpoint.
"""

import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import histomark

SETTINGS = {
    **{"width": 48, "depth": 2, "heads": 3, "patch_px": 8, "prototypes": 256, "head_width": 128},
    **{"input_px": 32, "local_px": 16, "local_views": 2, "drop_path": 0},
    **{"epochs": 6, "steps": 50, "batch": 32, "learning_rate": 5e-4, "teacher_momentum": 0.95},
}

FROM_HUB = {
    **{"input_px": 64, "local_px": 32, "local_views": 1, "prototypes": 256, "head_width": 512},
    **{"epochs": 3, "steps": 16, "batch": 16},
}


def images() -> Path:
    return Path(os.environ["HISTOMARK_DATA"]) / "ucsb-breast" / "images"


def launch(out: Path) -> subprocess.Popen[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"),
        *("-m", "histomark", "pretrain", str(images()), "-o", str(out), "--device=cpu"),
        *("--assume-mpp=0.5", "--tile-um=32"),
        *(f"--set=dino.{key}={value}" for key, value in SETTINGS.items()),
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )


def kill_after_an_epoch(out: Path) -> None:
    """Kill both training processes outright. Linux lists a process's children in /proc."""
    with launch(out) as torchrun:
        while not (out / "history.csv").exists():
            if torchrun.poll() is not None:
                raise RuntimeError(torchrun.communicate()[1])
            time.sleep(0.2)
        for child in Path(f"/proc/{torchrun.pid}/task/{torchrun.pid}/children").read_text().split():
            os.kill(int(child), signal.SIGKILL)
        torchrun.communicate()


def loss_fell(title: str, history: pd.DataFrame, prototypes: int) -> bool:
    """Print the history. The last loss must be below the first, and below an even guess's."""
    print(f"\n{title}\n\n| Epoch | Loss | Spread | Rank | Information |\n|---|---|---|---|---|")
    for row in history.itertuples(index=False):
        print("| {} | {:.2f} | {:.3f} | {:.1f} | {:.2f} |".format(*row))
    return history["loss"].iloc[-1] < min(history["loss"][0], math.log(prototypes))


def from_scratch(out: Path) -> bool:
    kill_after_an_epoch(out)
    with launch(out) as torchrun:
        log = torchrun.communicate()[1]
    if torchrun.returncode:
        raise RuntimeError(log)
    resumed = "Going on from" in log and "Epoch 1 of" not in log
    title = f"From random weights, {'resumed' if resumed else 'NOT resumed'} after the kill:"
    return loss_fell(title, pd.read_csv(out / "history.csv"), SETTINGS["prototypes"]) and resumed


def from_hub(out: Path) -> bool:
    settings = {f"dino.{key}": value for key, value in FROM_HUB.items()}
    result = histomark.pretrain(
        images(),
        out,
        start_from="dino-vits16",
        tile_um=64,
        assume_mpp=0.5,
        settings=settings,
        device="cpu",
    )
    return loss_fell("From `dino-vits16`:", result.history, FROM_HUB["prototypes"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch)
        passed = [from_scratch(folder / "scratch"), from_hub(folder / "hub")]
    sys.exit(0 if all(passed) else 1)
