"""The `labels` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import histomark
from histomark.cli import options as o
from histomark.cli.output import finish

app = Typer()
kinds = Typer(no_args_is_help=True, help="Turn molecular results into a table of labels.")
app.add_typer(kinds, name="labels")

Out = Annotated[Path, Option("--out", "-o", metavar="CSV", help="The table to write.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a different file of that name.")]
CancerType = Annotated[
    str | None, Option(help="Keep one cancer type, such as BRCA. `all` pools them.")
]
ScoreColumn = Annotated[str | None, Option(help="The column of scores, if it is not found.")]
Reference = Annotated[
    Path | None,
    Option(metavar="JSON", help="Use the cuts or medians stored beside an earlier table."),
]
Tested = Annotated[
    Path | None,
    Option(metavar="FILE", help="Everyone who was tested. Those with no finding are negative."),
]


@kinds.command()
def hrd(
    file: Annotated[Path, Argument(help="A table of HRD scores, or of LOH, TAI and LST.")],
    out: Out,
    cancer_type: CancerType = None,
    cuts: Annotated[
        list[float] | None,
        Option("--cut", help="A fixed cut to add to 42, such as 33. Repeatable."),
    ] = None,
    median_inclusive: Annotated[
        bool, Option("--median-inclusive", help="Count a score at the median as positive.")
    ] = False,
    reference: Reference = None,
    score_column: ScoreColumn = None,
    where: o.Where = None,
    patient_column: o.PatientColumn = None,
    overwrite: Overwrite = False,
) -> None:
    """HRD by the median, by tertiles and by a fixed cut."""
    finish(str(histomark.labels("hrd", **o.given(locals()))))


@kinds.command()
def mutations(
    file: Annotated[Path, Argument(help="A MAF file.")],
    out: Out,
    genes: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="In place of TP53, PIK3CA, MAP3K1, GATA3, ERBB2 and BRCA1."),
    ] = None,
    tested: Tested = None,
    cancer_type: CancerType = None,
    patient_column: o.PatientColumn = None,
    overwrite: Overwrite = False,
) -> None:
    """Each gene's mutation status. A patient who was not sequenced is unknown."""
    finish(str(histomark.labels("mutations", **o.given(locals()))))


@kinds.command()
def brca(
    file: Annotated[Path, Argument(help="A table of patient, gene, variant and ACMG class.")],
    out: Out,
    clinvar: Annotated[
        Path | None, Option(metavar="FILE", help="A ClinVar export, for variants with no class.")
    ] = None,
    class_column: Annotated[
        str | None, Option(help="The column of ACMG classes, if it is not found.")
    ] = None,
    tested: Tested = None,
    patient_column: o.PatientColumn = None,
    overwrite: Overwrite = False,
) -> None:
    """Pathogenic BRCA1 and BRCA2 variants and copy losses. An untested patient is unknown."""
    finish(str(histomark.labels("brca", **o.given(locals()))))


@kinds.command()
def hypoxia(
    file: Annotated[Path, Argument(help="An expression matrix, or a table of published scores.")],
    out: Out,
    gene_set: Annotated[
        Path | None, Option(metavar="FILE", help="A list of genes to use in place of Buffa's.")
    ] = None,
    units: Annotated[
        str | None, Option(help="counts, log2-counts or normalised. Default: from the values.")
    ] = None,
    reference: Reference = None,
    score_column: ScoreColumn = None,
    cancer_type: CancerType = None,
    where: o.Where = None,
    patient_column: o.PatientColumn = None,
    overwrite: Overwrite = False,
) -> None:
    """The Buffa hypoxia score. Hypoxic is a score above 0."""
    finish(str(histomark.labels("hypoxia", **o.given(locals()))))
