import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histomark import InputError
from histomark.cohorts.cohort import Cohort, read_cohort
from histomark.cohorts.tcga import NORMAL, NOT_PRIMARY, parse_barcode

UUID = "F6E9A5DF-D8FB-45CF-B4BD-C6B76294C291"
SLIDES = [
    f"TCGA-3C-AALI-01Z-00-DX1.{UUID}",
    f"TCGA-3C-AALI-01Z-00-DX2.{UUID}",
    f"TCGA-3C-AALI-11A-01-TS1.{UUID}",
    f"TCGA-NA-A4QV-01Z-00-DX1.{UUID}",
    "control",
]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("TCGA-3C-AALI", None),
        ("tcga.3c.aali", None),
        ("TCGA_3C_AALI_01", 1),
        ("TCGA-3C-AALI-11A", 11),
        ("TCGA.3C.AALI.06A.11R.A41B.07", 6),
        (f"C:\\gdc\\x/TCGA-3C-AALI-01Z-00-DX1.{UUID}.svs", 1),
        ("TCGA-3C-AALI.11e9a5df-d8fb.svs", None),
    ],
)
def test_barcodes_in_any_spelling(text, code):
    found = parse_barcode(text)
    assert (found.patient, found.site, found.sample_code) == ("TCGA-3C-AALI", "3C", code)


@given(
    st.from_regex(r"TCGA-[A-Z0-9]{2}-[A-Z0-9]{4}", fullmatch=True),
    st.integers(1, 29),
    st.sampled_from("-._ "),
    st.sampled_from([str.upper, str.lower]),
    st.sampled_from(["", "../x/", "C:\\TCGA-00-0000\\"]),
)
def test_any_barcode_gives_back_its_patient_and_sample(patient, code, gap, case, folder):
    found = parse_barcode(folder + case(f"{patient}-{code:02}A-DX1.svs".replace("-", gap)))
    assert (found.patient, found.sample_code) == (patient, code)


@pytest.mark.parametrize("text", ["TCGA-BRCA", "TCGA-3C-AALI7", "TCGA-3C-AALI/HE.svs", "007", ""])
def test_other_names_are_no_barcodes(text):
    assert parse_barcode(text) is None


@pytest.fixture
def files(tmp_path):
    pairs = [(name, tmp_path / "gdc" / str(k) / f"{name}.svs") for k, name in enumerate(SLIDES)]
    for _, path in pairs:
        path.parent.mkdir(parents=True)
        path.touch()
        path.with_suffix(".svs.parcel").touch()
    return pairs


@pytest.mark.parametrize("source", ["folder", "manifest", "files"])
def test_barcodes_stand_in_for_a_slide_table(tmp_path, files, source):
    table, manifest = tmp_path / "labels.csv", tmp_path / "manifest.txt"
    table.write_text(
        "sample,y\nTCGA.3C.AALI.11,0\ntcga.3c.aali.01,1\nTCGA-3C-AALI-06,0\nTCGA-NA-A4QV-06,0\n"
    )
    manifest.write_text("id\tfilename\n" + "".join(f"{UUID}\t{s}.svs\n" for s in SLIDES))
    listing = {"folder": tmp_path / "gdc", "manifest": manifest, "files": None}[source]
    cohort = read_cohort(table, columns=["y"], slide_table=listing, files=files).match(files)
    assert cohort.patients.to_dict("index") == {
        "TCGA-3C-AALI": {"y": "1", "site": "3C"},
        "TCGA-NA-A4QV": {"y": "0", "site": "NA"},
    }
    assert list(cohort.slides["slide"]) == [SLIDES[0], SLIDES[1], SLIDES[3]]
    reasons = list(cohort.left_out["reason"])
    assert (len(reasons), reasons.count(NORMAL), reasons.count(NOT_PRIMARY)) == (4, 2, 1)
    kept = read_cohort(table, slide_table=listing, files=files, where=["site=3c"])
    assert list(kept.patients.index) == ["TCGA-3C-AALI"]


def test_one_table_of_slides_finds_its_patients(tmp_path):
    table = tmp_path / "t.csv"
    table.write_text("slide,y\n" + "".join(f"{s},{int('-11A' not in s)}\n" for s in SLIDES[:4]))
    cohort = read_cohort(table, columns=["y"])
    assert cohort.patients["y"].to_dict() == {"TCGA-3C-AALI": "1", "TCGA-NA-A4QV": "1"}
    assert list(cohort.left_out["slide"]) == [SLIDES[2]]


def test_other_files_never_stand_in_for_patients(tmp_path):
    table = tmp_path / "t.csv"
    table.write_text("patient,y\na,1\nb,0\n")
    with pytest.raises(InputError, match="--slide-table"):
        read_cohort(table, files=[("a", tmp_path / "a.h5")])
    with pytest.raises(InputError, match="TCGA barcode"):
        read_cohort(table, slide_table=tmp_path)


def test_files_alone_pool_by_barcode(files):
    cohort = Cohort.from_files(files)
    counts = cohort.slides["patient"].value_counts().to_dict()
    assert counts == {"TCGA-3C-AALI": 2, "TCGA-NA-A4QV": 1, "control": 1}
    assert list(cohort.patients["site"].fillna("")) == ["3C", "NA", ""]
    assert list(cohort.left_out["slide"]) == [SLIDES[2]]
    with pytest.raises(InputError, match="normal tissue"):
        Cohort.from_files(files[2:3])


@pytest.mark.parametrize("listing", ["labels/gdc_manifest_brca.txt", "tcga-brca/features", None])
def test_real_barcodes_give_the_published_cohort(data, listing):
    files = [(path.stem, path) for path in (data / "tcga-brca/features").iterdir()]
    cohort = read_cohort(
        data / "labels/DDRscores.txt",
        columns=["HRD_Score"],
        slide_table=listing and data / listing,
        files=files,
    ).match(files)
    known = pd.read_csv(data / "tcga-brca/cohort.csv", dtype={"site": str})
    scores = pd.read_csv(data / "labels/DDRscores.txt", sep="\t")
    scores = scores.assign(patient=scores["patient_id"].str[:12])
    known = known.merge(scores, on="patient").set_index("slide")
    assert set(cohort.slides["slide"]) == set(known.index)
    known = known.drop_duplicates("patient").set_index("patient").sort_index()
    assert cohort.numbers("HRD_Score").equals(known["HRD_Score"])
    assert list(cohort.patients["site"]) == list(known["site"])
