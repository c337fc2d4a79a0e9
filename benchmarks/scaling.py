"""Each command on its usual input and on ten times as much: `python -m benchmarks.scaling [KEEP]`.

It needs HISTOMARK_DATA. Memory is the peak of the command and its workers together.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import torch

from benchmarks.commands import cases, check, draw_inputs, title_of, typed

TIMES, MOST_TIME, MOST_MEMORY = 10, 10, 2.5
WITHOUT_SLIDES = (
    "list",
    "labels",
    "train linear",
    "compare",
    "predict",
    "cutpoint",
    "apply",
    "demo",
)


def copy_tables(data: Path, folder: Path, times: int) -> None:
    """Real cohorts, repeated under new names. Noise keeps the copies from being twins or ties."""
    rng = np.random.default_rng(0)
    (folder / "features").mkdir(parents=True)
    cohort = pd.read_csv(data / "tcga-brca/cohort.csv").dropna(subset="tp53")
    for slide in cohort["slide"]:
        tiles = torch.load(data / f"tcga-brca/features/{slide}.pt", weights_only=True).float()
        for copy in range(times):
            noise = torch.from_numpy(rng.normal(size=tiles.shape[1])).float() * tiles.std()
            torch.save(tiles + noise / 4, folder / f"features/{copy}-{slide[5:23]}.pt")
    names = {"slide": cohort["slide"].str[5:23], "patient": cohort["patient"].str[5:]}
    copies = [
        cohort.assign(**{column: f"{copy}-" + name for column, name in names.items()})
        for copy in range(times)
    ]
    pd.concat(copies).to_csv(folder / "tcga.csv", index=False)

    trial = pd.concat([pd.read_csv(data / "survival/gbsg2.csv")] * times, ignore_index=True)
    trial[["progrec", "estrec", "time"]] += rng.random((len(trial), 3))
    trial["first"], trial["second"] = rng.normal(trial["age"], 5, (2, len(trial))).round()
    trial.to_csv(folder / "trial.csv", index_label="patient")

    counts = pd.read_csv(data / "labels/tcga_brca_counts.tsv.gz", sep="\t", index_col=0)
    wide = pd.concat([counts] * times, axis=1)
    wide.set_axis([f"P{n}" for n in range(wide.shape[1])], axis=1).to_csv(folder / "counts.csv")


def table_cases(folder: Path):
    """The commands whose usual input is a whole cohort's table, as `cases` gives them."""
    trial, features = folder / "trial.csv", folder / "features"
    training = {"target": "tp53", "features": features}
    yield "labels", ["hypoxia", folder / "counts.csv"], {}
    # With near copies among its validation patients, the larger cohort would never stop early.
    schedule = {"optimiser.members": 1, "optimiser.epochs": 5}
    yield "train TCGA", [folder / "tcga.csv"], training | {"settings": schedule}
    yield "train linear", [folder / "tcga.csv"], training | {"recipe": "linear"}
    yield "compare", [["train TCGA", "train linear"]], {}
    yield "predict", ["train TCGA", features], {}
    outcome = {"time": "time", "event": "cens", "event_value": "1"}
    yield "evaluate", [trial], outcome | {"score": "pnodes"}
    yield "agreement", [trial], {"reference": trial, "score": "first", "column": "second"}
    yield "cutpoint", [trial], outcome | {"readouts": "progrec,estrec"}
    yield "apply", ["cutpoint/rule.json", trial], outcome


def cost(words: list[str], folder: Path) -> tuple[float, float]:
    """Seconds by the clock, and the peak in GB."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as said:
        command = psutil.Popen(
            [sys.executable, *words], cwd=folder, stdout=said, stderr=subprocess.STDOUT
        )
        while command.poll() is None:
            with suppress(psutil.Error):
                family = [command, *command.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.2)
        said.seek(0)
        check(words, folder, command.returncode, said.read())
    return time.perf_counter() - start, peak / 1e9


def measure(folder: Path, times: int):
    data, inputs = Path(os.environ["HISTOMARK_DATA"]).resolve(), folder / "inputs"
    if not inputs.exists():
        draw_inputs(inputs, large=False, times=times)
        copy_tables(data, inputs, times)
    calls = [c for c in cases(inputs, data, large=False) if not c[0].startswith(WITHOUT_SLIDES)]
    for name, given, options in [*calls, *table_cases(inputs)]:
        out = name + ".csv" * (name == "labels")
        given = ["extract"] if name == "cluster_map" else given
        yield name, *cost(typed(name.split()[0], given, [out], options), folder)


def main(keep: str = "") -> int:
    missed = False
    print("| command | seconds | ten times the input | GB | ten times the input |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        runs = (measure(Path(keep or temporary, str(n)).resolve(), n) for n in (1, TIMES))
        for (name, seconds, gb), (_, longer, more) in zip(*runs, strict=True):
            missed |= longer > MOST_TIME * seconds or more > MOST_MEMORY * gb
            print(
                f"| {title_of(name)} | {seconds:.1f} | {longer / seconds:.1f}× | {gb:.2f} | "
                f"{more / gb:.1f}× |",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
