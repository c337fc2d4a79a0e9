"""`encoders` and `recipes`: what there is to choose from.

The command line prints the rows themselves, since pandas takes longer to import than all the rest.
"""

from typing import TYPE_CHECKING, Any

from histomark.encoders.table import ENCODERS
from histomark.options.declare import command
from histomark.options.slides import ListEncoders, ListRecipes

if TYPE_CHECKING:
    import pandas as pd

Rows = list[dict[str, Any]]


@command(ListEncoders)
def list_encoders(_: ListEncoders) -> "pd.DataFrame":
    return _table(encoder_rows())


@command(ListRecipes)
def list_recipes(_: ListRecipes) -> "pd.DataFrame":
    return _table(recipe_rows())


def encoder_rows() -> Rows:
    """What a user must know of each encoder."""
    columns = ["name", "width", "licence", "gated", "pretraining", "hub_id"]
    return [{column: getattr(row, column) for column in columns} for row in ENCODERS.values()]


def recipe_rows() -> Rows:
    """Each built-in recipe's name and description."""
    from histomark.recipes.loading import load_recipe, recipe_names

    return [{"name": name, "description": load_recipe(name).description} for name in recipe_names()]


def _table(rows: Rows) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(rows)
