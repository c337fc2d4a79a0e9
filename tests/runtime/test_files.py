import csv
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histomark import InputError
from histomark.runtime.files import atomic_path, read_csv, read_json, write_csv, write_json
from histomark.runtime.outputs import claim


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "a").write_text("old")

    def interrupted():
        with atomic_path(tmp_path / "a") as partial:
            partial.write_text("new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_a_folder_is_replaced_whole(tmp_path):
    for name in ("old", "new"):
        with atomic_path(tmp_path / "model") as partial:
            write_json(partial / name, {})
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "new"]


def test_a_folder_survives_an_interrupt_between_its_two_renames(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    write_json(tmp_path / "model" / "old", {})
    monkeypatch.setattr(type(tmp_path), "replace", interrupt)
    with pytest.raises(KeyboardInterrupt), atomic_path(tmp_path / "model") as partial:
        partial.mkdir()
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "old"]


@given(st.lists(st.text("=+-@'\"\t\r\n,07eNA.é ", min_size=1), min_size=1, max_size=5))
def test_text_survives_a_table_and_never_becomes_a_formula(tmp_path_factory, cells):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    write_csv(path, pd.DataFrame({"patient": cells, "value": -1.5}))
    with path.open(newline="", encoding="utf-8") as file:
        assert all(row[0][0] not in "=+-@\t\r" for row in csv.reader(file))
    table = read_csv(path, numbers=["value"])
    assert (list(table["patient"]), set(table["value"])) == (cells, {-1.5})


def test_json_is_strict(tmp_path):
    write_json(tmp_path / "a.json", {"a": [np.nan, np.float32(0.5), np.array([np.inf])]})
    assert json.loads((tmp_path / "a.json").read_text()) == {"a": [None, 0.5, [None]]}


def test_json_nested_too_deeply_is_a_value_error(tmp_path):
    (tmp_path / "a.json").write_text("[" * 1_000_000)
    with pytest.raises(ValueError, match="nested too deeply"):
        read_json(tmp_path / "a.json")


def test_only_the_same_run_may_write_again(tmp_path):
    for _ in range(2):
        claim(tmp_path, "train", {"recipe": {"epochs": 5, "rings": (1, 2)}})
    (tmp_path / "metrics.json").touch()
    with pytest.raises(InputError, match=r"differs in 'recipe.epochs'.*--overwrite"):
        claim(tmp_path, "train", {"recipe": {"epochs": 6, "rings": (1, 2)}})
    with pytest.raises(InputError, match="results of `train`"):
        claim(tmp_path, "predict", {})
    claim(tmp_path, "predict", {}, overwrite=True)
    claim(tmp_path, "predict", {})


def test_files_of_unknown_origin_are_protected(tmp_path):
    (tmp_path / "a.h5").touch()
    with pytest.raises(InputError, match=r"a\.h5"):
        claim(tmp_path, "extract", {}, results=["*.h5"])
