"""`make bench` has a place for every benchmark, and puts only finished figures there."""

from pathlib import Path
from subprocess import CompletedProcess

from benchmarks import __main__ as runner


def block(call, text):
    return f"<!-- benchmark: {call} -->\n\n{text}\n\n<!-- end -->\n"


def test_the_page_and_the_folder_list_the_same_benchmarks():
    on_page = {call.split()[0] for call in runner.BLOCK.findall(runner.PAGE.read_text())}
    assert on_page == {path.stem for path in Path(runner.__file__).parent.glob("[a-z]*.py")}


def test_figures_replace_their_own_block_and_a_miss_is_marked(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(block("a one", "old") + block("a two", "old"))
    assert runner.record(page, "a one", CompletedProcess([], 0, r"| \1 |", ""))
    assert page.read_text() == block("a one", r"| \1 |") + block("a two", "old")
    assert not runner.record(page, "a two", CompletedProcess([], 1, "slow", ""))
    assert page.read_text().endswith(block("a two", "slow\n\n**A target was missed.**"))


def test_a_crash_keeps_the_old_figures(tmp_path, monkeypatch):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks" / "__init__.py").touch()
    (tmp_path / "benchmarks" / "good.py").write_text("import sys; print(sys.argv[1:])")
    (tmp_path / "benchmarks" / "bad.py").write_text("print('| half |', flush=True); 1 / 0")
    monkeypatch.chdir(tmp_path)
    page = tmp_path / "page.md"
    page.write_text(block("bad", "old") + runner.FIRST_UNTIMED + block("good x", "old"))
    assert runner.main([], page) == 1
    assert page.read_text() == block("bad", "old") + runner.FIRST_UNTIMED + block("good x", "['x']")


def test_the_gpu_benchmark_runs_on_a_cpu_and_its_results_agree(tiny_encoder, capsys):
    from benchmarks import gpu

    assert gpu.main("cpu", str(tiny_encoder), side=384) == 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [float(row[1]) > 0 and float(row[2]) > 0 for row in rows] == [True] * 3
