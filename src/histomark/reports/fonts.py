"""A cut-down copy of the figures' font: embedding the whole takes most of a PDF's time."""

from functools import cache
from pathlib import Path
from typing import Any

from histomark.errors import HistomarkError
from histomark.runtime.files import atomic_path
from histomark.runtime.fingerprints import fingerprint

_NAME = "DejaVu Sans Common"
_LETTERS = frozenset(map(chr, [*range(9, 127), *range(160, 256)])) | set("−–—…≤≥ρ’")  # noqa: RUF001


def quick_font(svg: str) -> dict[Any, Any]:
    """The settings that use that copy, if it has every letter of this figure."""
    if not set(svg) <= _LETTERS or "font-weight" in svg or "font-style" in svg:
        return {}
    return {"font.sans-serif": [_NAME]} if _install() else {}


@cache
def _install() -> bool:
    import matplotlib as mpl
    from matplotlib import font_manager

    path = Path(
        mpl.get_cachedir(), f"histomark-{fingerprint(mpl.__version__, sorted(_LETTERS))}.ttf"
    )
    try:
        if not path.exists():
            _cut(font_manager.findfont("DejaVu Sans"), path)
    except (OSError, HistomarkError):
        return False
    entry = font_manager.FontEntry(fname=str(path), name=_NAME, weight=400, size="scalable")
    font_manager.fontManager.ttflist.append(entry)
    return True


def _cut(whole: str, path: Path) -> None:
    from fontTools import subset

    options = subset.Options(layout_features=["kern"], hinting=False, legacy_kern=True)
    options.glyph_names = True
    options.drop_tables += ["FFTM", "MATH"]
    with subset.load_font(whole, options) as font, atomic_path(path) as draft:
        cutter = subset.Subsetter(options)
        cutter.populate(text="".join(_LETTERS))
        cutter.subset(font)
        font.save(draft)
