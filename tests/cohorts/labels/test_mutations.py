import pandas as pd
import pytest

from histomark import InputError

MAF = [
    "#version gdc-1.0.0",
    "Hugo_Symbol\tVariant_Classification\tTumor_Sample_Barcode\tcase_id",
    "TP53\tMissense_Mutation\tTCGA-A1-0001-01A-11D-A41F-09\tu1",
    "TP53\tSilent\tTCGA-A1-0002-01A\tu2",
    "GATA3\tframe_shift_ins\ttcga.a1.0002.01a\tu2",
    "TP53\tNonsense_Mutation\tTCGA-A1-0002-06A\tu2",
    "TP53\tNonsense_Mutation\tTCGA-A1-0003-11A\tu3",
    "TTN\tIntron\tTCGA-A1-0004-01A\tu4",
]


def test_only_protein_changes_in_the_primary_tumour_count(saved, label):
    table = label("mutations", saved(*MAF))
    assert list(table.index) == ["TCGA-A1-0001", "TCGA-A1-0002", "TCGA-A1-0004"]
    assert (list(table["tp53"]), list(table["gata3"])) == ([1, 0, 0], [0, 1, 0])
    assert set(table["erbb2"]) == {-1}


def test_a_sequenced_patient_with_no_call_is_wild_type(saved, label):
    tested = saved("TCGA.A1.0001", "TCGA-A1-0009-01", "TCGA-A1-0008-10", name="tested.txt")
    table = label("mutations", saved(*MAF), genes=["tp53, ttn"], tested=tested)
    assert list(table.columns) == ["site", "tp53", "ttn"]
    assert table["tp53"].rename(lambda name: name[-1]).to_dict() == {"1": 1, "2": 0, "4": 0, "9": 0}


def test_a_listed_patient_who_was_not_tested_is_never_wild_type(saved, label):
    tested = saved("patient,tested", "TCGA-A1-0001,yes", "TCGA-A1-0009,no", name="tested.csv")
    with pytest.raises(InputError, match="'no', 'yes' in a column 'tested'"):
        label("mutations", saved(*MAF), tested=tested)


def test_a_misspelt_gene_or_class_is_refused(saved, label):
    with pytest.raises(InputError, match="'HER2'"):
        label("mutations", saved(*MAF), genes=["TP53", "HER2"])
    with pytest.raises(InputError, match="line 9: 'Misense'"):
        label("mutations", saved(*MAF, "TP53\tMisense\tTCGA-A1-0005-01A\tu5"))


def test_tcga_calls_agree_with_the_published_join(data, label):
    genes = ["tp53", "pik3ca", "cdh1", "gata3", "map3k1"]
    known = pd.read_csv(data / "labels/tcga_brca_patients.csv", index_col="patient")[genes]
    table = label("mutations", data / "labels/MC3_BRCA.maf.gz", genes=genes)
    assert table[genes].astype(float).reindex(known.index).equals(known)
    assert 0 < known["tp53"].isna().sum() < len(known)


def test_a_tested_patient_with_another_cancer_is_not_wild_type(saved, label):
    maf = ["patient,gene,mutation_type,cancer_type", "a,TP53,Missense,BRCA", "b,TP53,Missense,OV"]
    tested = saved("a", "b", "c", name="tested.txt")
    table = label("mutations", saved(*maf), genes=["TP53"], tested=tested, cancer_type="BRCA")
    assert table["tp53"].to_dict() == {"a": 1, "c": 0}


def test_a_markdown_fence_is_no_patient(saved, label):
    tested = saved("```text", "TCGA-A1-0001", "TCGA-A1-0009", "```", name="tested.txt")
    table = label("mutations", saved("```", *MAF, "```"), genes=["TP53"], tested=tested)
    assert [name[-1] for name in table.index] == list("1249")
