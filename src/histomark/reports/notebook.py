"""How a command's result shows itself in a notebook."""

from html import escape
from pathlib import Path

import pandas as pd

ROWS = 10


class Shown:
    """Shows a result's own words, the report in its `folder` if there is one, and its tables."""

    def _repr_html_(self) -> str:
        parts = []
        if type(self).__str__ is not object.__str__:
            parts.append(f'<p style="white-space: pre-wrap"><b>{escape(str(self))}</b></p>')
        folder: Path | None = getattr(self, "folder", None)
        if folder and (report := folder / "report.html").is_file():
            # In a frame of its own, so that its styles leave the notebook alone.
            page = escape(report.read_text(encoding="utf-8"))
            style = "width: 100%; height: 32rem; border: 1px solid #ccc; background: white"
            parts.append(
                f'<iframe title="Report" sandbox style="{style}" srcdoc="{page}"></iframe>'
            )
        for name, table in vars(self).items():
            if isinstance(table, pd.DataFrame) and len(table):
                summary = f"<summary>{name}: {len(table):,} rows</summary>"
                rows = table.to_html(max_rows=ROWS, index=False)
                parts.append(f"<details{' open' * (not folder)}>{summary}{rows}</details>")
        return "\n".join(parts)
