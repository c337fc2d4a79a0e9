import base64

import pandas as pd
import pytest
from matplotlib.figure import Figure

from histomark.reports import page


@page.styled
def draw(out, height):
    figure = Figure()
    figure.subplots().bar(["a"], [height])
    return page.save_figure(figure, out, f"bar.{height}", pd.DataFrame({"height": [height]}))


@pytest.fixture(autouse=True)
def _template(monkeypatch):
    template = page._templates.from_string("{{ sources | join(' ') }}")
    monkeypatch.setattr(page._templates, "get_template", lambda _: template)


def report(out):
    page.write_page(out / "report.html", "", sources=[draw(out, height) for height in (1, 2, 3)])
    draw(out, 4)


def test_figures_saved_together_equal_those_saved_in_turn(tmp_path):
    report(tmp_path / "turns")
    page.figures_together(report)(tmp_path / "together")
    turns, together = (
        {path.name: path.read_bytes() for path in (tmp_path / way).rglob("*") if path.is_file()}
        for way in ("turns", "together")
    )
    assert len(together) == 13
    assert together == turns
    second = together["report.html"].split()[1].split(b",")[1]
    assert base64.b64decode(second) == together["bar.2.svg"]


def test_a_failed_report_leaves_no_figure_to_the_next(tmp_path):
    @page.figures_together
    def failing():
        draw(tmp_path / "first", 1)
        raise KeyError

    with pytest.raises(KeyError):
        failing()
    page.figures_together(report)(tmp_path / "second")
    assert not list((tmp_path / "first").rglob("*.svg"))
