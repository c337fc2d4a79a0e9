import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from histomark.cli import main


@pytest.fixture
def run(monkeypatch, capsys):
    """Run the program in this process, and give its exit status and all that it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["histomark", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, "".join(capsys.readouterr())

    return run


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "histomark", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +([\w.]+)$", finished.stderr, re.MULTILINE))
    assert "typer" in imported
    assert not imported & {"torch", "pandas", "numpy"}


def test_exit_status_tells_failed_slides_from_bad_input(run, drawn, tiny_encoder, tmp_path):
    (tmp_path / "empty.svs").touch()
    good, options = (
        drawn / "slides" / "P001-HE.svs",
        ("-o", tmp_path / "f", "--encoder", tiny_encoder),
    )
    assert run("extract", good, *options)[0] == 0
    status, printed = run("extract", good, tmp_path / "empty.svs", *options)
    assert (status, "1 ok, 1 failed" in printed) == (1, True)
    status, printed = run("extract", tmp_path / "absent", *options)
    assert (status, printed.count("\n"), "absent" in printed) == (2, 1, True)


def test_the_tables_are_listed(run):
    assert re.search(r"midnight +3072 +MIT +no +TCGA", run("encoders")[1])
    assert "abmil" in run("recipes")[1]


def test_a_rule_is_locked_on_the_readout_asked_for(run, tmp_path):
    rng = np.random.default_rng(0)
    strong, weak = rng.random((2, 120))
    months = rng.exponential(np.where(strong > 0.5, 40, 5))
    trial = pd.DataFrame({"strong": strong, "weak": weak, "months": months, "died": "yes"})
    trial.loc[::10, "died"] = "no"
    trial.to_csv(tmp_path / "trial.csv", index_label="patient")
    outcome = ("--time", "months", "--event", "died", "--readouts", "strong,weak")
    quick = ("--repeats", 2, "--permutations", 19, "-o", tmp_path / "search")
    status, printed = run("cutpoint", tmp_path / "trial.csv", *outcome, *quick, "--lock", "weak")
    assert status == 0
    assert re.search("First in rank: strong .* The rule is for weak", printed)
    assert json.loads((tmp_path / "search/rule.json").read_text())["readout"] == "weak"
