"""Each main command from start to end, as a user runs it, on the real data.

Run `python -m benchmarks.commands` with HISTOMARK_DATA set. It exits with 1 if `train` is much
slower with every core than with one, as happens when thread pools wait for each other.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time

MAX_SLOWDOWN = 1.25
TCGA = "{data}/tcga-brca/cohort.csv --target thrd --features {data}/tcga-brca/features"
UCSB = "{data}/ucsb-breast/images --assume-mpp 0.5"
ALL_CORES, ONE_THREAD = "`train`, 456 TCGA patients", "the same on one thread"
COMMANDS = {
    "`inspect`, 58 UCSB images": f"inspect {UCSB} -o inspect",
    "`extract` of those, ViT-S": f"extract {UCSB} --encoder dino-vits16 -o features",
    "`train` on those": "train {data}/ucsb-breast/cohort.csv --target malignant "
    "--features features -o ucsb",
    "`explain` on those": f"explain ucsb {UCSB} -o explain",
    "`morphology` on those": f"morphology ucsb {UCSB} -o morphology",
    ALL_CORES: f"train {TCGA} -o tcga",
    ONE_THREAD: f"train {TCGA} -o tcga-one",
    "`predict`, 749 feature files": "predict tcga {data}/tcga-brca/features -o predict",
    "`score`, 9 HER2 cores": "score {data}/her2-cores/images --assume-mpp 0.3 -o score",
    "`cutpoint`, 686 GBSG2 patients": "cutpoint {data}/survival/gbsg2.csv --time time "
    "--event cens --event-value 1 --readouts progrec,estrec -o cutpoint",
}


def run(command: str, folder: str, environment: dict[str, str]) -> tuple[float, float]:
    """Seconds on the clock, and of processor time with the command's workers."""
    data = os.path.realpath(os.environ["HISTOMARK_DATA"])
    words = [sys.executable, "-m", "histomark", *(w.format(data=data) for w in command.split())]
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run(words, cwd=folder, env=os.environ | environment, stdout=sys.stderr, check=True)
    clock, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return clock, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> int:
    print("| command | seconds | CPU seconds |\n|---|---|---|")
    clock, one = {}, {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        for name, command in COMMANDS.items():
            clock[name], processor = run(command, folder, one if name == ONE_THREAD else {})
            print(f"| {name} | {clock[name]:.0f} | {processor:.0f} |", flush=True)
    return int(clock[ALL_CORES] > MAX_SLOWDOWN * clock[ONE_THREAD])


if __name__ == "__main__":
    sys.exit(main())
