import json

import pandas as pd
import pytest

from histomark import InputError
from histomark.cohorts.splits import read_folds

PATIENTS = pd.Index(["007", "7", "NA", "TCGA-3C-AALI", "unlisted"])
SLIDES = pd.DataFrame(
    {"slide": ["a.1", "a.2", "b", "c"], "patient": ["007", "007", "7", "NA"]},
)
T = "TCGA-3C-AALI-01Z-00-DX"
STAMP = [(["NA", "TCGA-3C-AALI"], ["007", "7"]), (["007", "7"], ["NA", "TCGA-3C-AALI", "other"])]
FORMS = {
    "ours": {"folds.csv": "patient,fold\n007,1\n7,1\nNA,2\nTCGA-3C-AALI,2\nunlisted,\n"},
    "units": {"folds.csv": "patient,fold\n,1 to 2\n007,1\n7,1\nNA,2\nTCGA-3C-AALI,2\n"},
    "slides": {"folds.csv": f"Slide ID;Fold\na.1.svs;2\na.2;2.0\nb;2\nc.h5;10\n{T}1;10\n{T}2;10\n"},
    "long": {
        "folds.csv": "patient,fold,split\n007,0,test\n7,0,Test\nNA,0,train\n007,1,train\n"
        "NA,1,test\ntcga.3c.aali,1,test\n"
    },
    "wide": {
        "folds.csv": "case_id,fold_0,fold_1\n007,test,train\n7,test,val\nNA,train,test\n"
        "TCGA-3C-AALI,train,test\n"
    },
    "stamp": {
        "splits.json": json.dumps(
            {"splits": [{"train_patients": a, "test_patients": b} for a, b in STAMP]}
        )
    },
    "clam": {
        "splits_2.csv": f",train,val,test\n0,c,{T}1,a.1\n1,,,a.2\n2,,,b\n",
        "splits_10.csv": f",train,val,test\n0,a.1,b,c\n1,a.2,,{T}1\n",
        "splits_2_descriptor.csv": ",train,val,test\nyes,1,1,2\n",
    },
    "validation only": {
        "splits_0.csv": ",train,val\n0,NA,007\n1,,7\n",
        "splits_1.csv": f",train,val,test\n007,True,False,False\nc,False,True,False\n"
        f"{T}1,False,True,False\n",
    },
}


def folds_from(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text)
    return read_folds(folder, PATIENTS, SLIDES)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_folds(tmp_path, form):
    assert list(folds_from(tmp_path, FORMS[form]).fillna(-1)) == [0, 0, 1, 1, -1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"folds.csv": "slide,fold\na.1,1\na.2,2\nb,2\n"}, "'007' is tested in fold '1' and"),
        ({"splits_0.csv": f",train,val\n0,{T}1,{T}2\n"}, "two sides.*TCGA-3C-AALI"),
        ({"splits_0.csv": ",train,val,test\n0,a.1,a.2,b\n"}, "two sides.*007"),
        ({f"splits_{k}.csv": ",train,test\n0,c,b\n" for k in (0, 1)}, "'7' is tested in"),
        ({"splits_0.csv": ",train,test\n0,c,b\n"}, "one test fold"),
        ({"folds.csv": "patient,split\n007,train\n7,test\n"}, "one test fold"),
        ({"folds.csv": "patient,fold\n007,-1\n7,0\nNA,1\n"}, "line 2: '-1'"),
        ({"folds.csv": "patient,fold\n007,1\n7,2\nNA,holdout\n"}, "line 4: 'holdout'"),
        ({"folds.csv": "patient,fold\nx,0\ny,1\n"}, "none of them"),
        ({"folds.csv": "patient,fold\n,0\n,1\n"}, "tests nobody"),
        ({"folds.csv": "patient,y\n007,0\n7,1\n"}, "no column 'fold'"),
        ({"splits.json": "[1, 2]"}, "STAMP"),
        ({"notes.txt": "a\nb\n"}, "holds no folds"),
    ],
)
def test_unsound_splits_are_refused(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        folds_from(tmp_path, files)
