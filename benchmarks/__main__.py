"""Run the benchmarks, and put what each prints into its place in docs/benchmarks.md.

`python -m benchmarks [NAME ...]` runs the named ones, or all. The page gives each one's arguments
in the comment that opens its block. It exits with 1 if any missed a target or failed.
"""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from histomark.runtime.cores import available_cores
from histomark.runtime.files import write_text

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
BLOCK = re.compile(r"<!-- benchmark: (.+?) -->\n.*?<!-- end -->", re.DOTALL)
# Benchmarks above this heading have the machine to themselves. The rest get a core each.
FIRST_UNTIMED = "\n## Models from H&E\n"
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"), "1")
MOST_AT_ONCE = 4

# A benchmark exits with 1 when it misses a target. So does Python after an error, unless told.
MISSED = 1
LAUNCH = """
import os, runpy, sys, traceback
sys.excepthook = lambda *error: (traceback.print_exception(*error), os._exit(2))
runpy.run_module("benchmarks." + sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


def run(call: str, environment: dict[str, str]) -> subprocess.CompletedProcess[str]:
    start = time.monotonic()
    command = [sys.executable, "-c", LAUNCH, *call.split()]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    print(f"\n{call}: {time.monotonic() - start:.0f} s\n{done.stdout}", flush=True)
    return done


def record(page: Path, call: str, done: subprocess.CompletedProcess[str]) -> bool:
    """Put a finished benchmark on the page, and say if it passed. A failed one changes nothing."""
    if done.returncode not in (0, MISSED) or not done.stdout.strip():
        print(f"{call} failed:\n{done.stderr[-4000:]}", file=sys.stderr, flush=True)
        return False
    verdict = "\n\n**A target was missed.**" if done.returncode else ""
    fresh = f"<!-- benchmark: {call} -->\n\n{done.stdout.strip()}{verdict}\n\n<!-- end -->"
    text = page.read_text(encoding="utf-8")
    write_text(page, BLOCK.sub(lambda block: fresh if block[1] == call else block[0], text))
    return not done.returncode


def main(names: list[str], page: Path = PAGE) -> int:
    timed, untimed = map(BLOCK.findall, page.read_text(encoding="utf-8").split(FIRST_UNTIMED))
    known = {call.split()[0] for call in timed + untimed}
    if unknown := set(names) - known:
        sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from: {sorted(known)}")
    missed, side_by_side = [], min(available_cores(), MOST_AT_ONCE)
    for calls, at_once, environment in ((timed, 1, {}), (untimed, side_by_side, ONE_THREAD)):
        chosen = [call for call in calls if call.split()[0] in (names or known)]
        pool = ThreadPoolExecutor(at_once)
        try:
            runs = {pool.submit(run, call, environment): call for call in chosen}
            missed += [runs[r] for r in as_completed(runs) if not record(page, runs[r], r.result())]
        finally:
            pool.shutdown(cancel_futures=True)
    print(f"Missed or failed: {', '.join(missed)}" if missed else "Every target was met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
