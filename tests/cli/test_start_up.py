"""A command imports only the slow libraries that it uses."""

import subprocess
import sys

import pytest


def imported(*words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *map(str, words)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return {line.split("|")[-1].strip() for line in done.stderr.splitlines()}, done.stdout


@pytest.mark.parametrize(("command", "row"), [("encoders", "vgg19"), ("recipes", "wagner")])
def test_a_listing_needs_no_table_library_and_is_printed_to_its_end(command, row):
    modules, printed = imported("-m", "histomark", command)
    assert "typer" in modules
    assert not modules & {"pandas", "numpy"}
    assert printed.splitlines()[-1].startswith(row)


def test_training_needs_no_compiler(drawn, tiny_encoder, tmp_path):
    options = {"target": "atypia", "slides": f"{drawn}/slides", "encoder": str(tiny_encoder)}
    options |= {"folds": 2, "settings": {"tiles.size_um": 128, "optimiser.epochs": 1}}
    call = f"histomark.train({str(drawn / 'cohort.csv')!r}, {str(tmp_path)!r}, **{options})"
    modules, _ = imported("-c", f"import histomark; {call}")
    assert {"timm", "torch.optim.adamw"} <= modules
    assert not modules & {"torch._dynamo", "numba", "sklearn"}


def test_a_users_program_can_still_use_torchs_compiler():
    program = """
import histomark.encoders.inference, sys, torch, torchvision
assert "torch._dynamo" not in sys.modules
assert sys.modules["torchvision.ops.roi_align"].is_compile_supported("meta") is False
print(torch.compile(lambda x: x + 1, backend="eager")(torch.ones(())).item())
"""
    assert imported("-c", program)[1] == "2.0\n"
