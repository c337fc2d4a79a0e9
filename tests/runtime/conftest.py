import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import histomark
from tests.runtime.processes import contents, wait_until


@pytest.fixture(scope="session")
def slides(drawn, tmp_path_factory):
    """Five slides, of which `slide-c` is broken."""
    folder = tmp_path_factory.mktemp("five")
    for letter, path in zip("abde", sorted((drawn / "slides").iterdir()), strict=False):
        shutil.copy(path, folder / f"slide-{letter}.svs")
    (folder / "slide-c.svs").write_text("not a slide")
    return folder


@pytest.fixture(scope="session")
def inspected(slides, tmp_path_factory):
    """The files of an undisturbed `inspect`."""
    out = tmp_path_factory.mktemp("inspected")
    histomark.inspect(slides, out)
    return contents(out)


@pytest.fixture(scope="session")
def extracted(slides, tiny_encoder, tmp_path_factory):
    """The files of an undisturbed `extract`, with tiles of 16 µm."""
    out = tmp_path_factory.mktemp("extracted")
    histomark.extract(slides, out, encoder=tiny_encoder, tile_um=16)
    return contents(out)


@pytest.fixture
def fault(tmp_path, monkeypatch):
    """Plan a fault for the workers of programs started later. Returns a wait for its victim."""
    folder, plan = tmp_path / "faults", []
    folder.mkdir()
    monkeypatch.setenv("FAULTS", str(folder))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "faults"), prepend=os.pathsep)
    monkeypatch.syspath_prepend(Path(__file__).parent / "faults")  # for this process's own workers

    def add(event, name, action, once=False):
        struck = folder / f"struck-{len(plan)}"
        plan.append((event, name, action, once))
        (folder / "plan.json").write_text(json.dumps(plan))
        return lambda: wait_until(struck.is_symlink) and int(struck.readlink().name)

    return add


@pytest.fixture
def fill_disk(monkeypatch):
    """A call that stops the files of the process that makes it at 20 kB.

    Python would cut its compiled modules short too, and every later import of them would fail.
    """
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, most))


@pytest.fixture
def start():
    """Start Python with these arguments. Whatever still runs at the end is killed."""
    started = []

    def start(*arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
        command = [sys.executable, *map(str, arguments)]
        started.append(subprocess.Popen(command, text=True, start_new_session=True, **options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
