"""Principal axes that describe a cohort, and no one patient."""

import numpy as np

from histomark.arrays import Floats, Ints

MAX_AXES = 64
PATIENTS_AN_AXIS = 15
LARGEST_SHARE = 1 / 3


def axis_count(patients: Ints) -> int:
    """How many axes these patients allow. More would fit them so closely as to give them away."""
    return min(MAX_AXES, len(np.unique(patients)) // PATIENTS_AN_AXIS)


def shared_axes(centred: Floats, patients: Ints, count: int) -> tuple[Floats, Floats]:
    """The `count` strongest axes (axes, D) of the rows, and the variance along each.

    They are stored in a model that may be shared, so an axis that one patient dominates is left
    out: it points at that patient. `patients` numbers the patient of each row.
    """
    owners = np.unique(patients, return_inverse=True)[1]
    rows, wide = centred.astype(np.float64), centred.shape[1] > len(centred)
    # The smaller of the two products has the same axes, at a fraction of the cost of an SVD.
    squares, vectors = np.linalg.eigh(rows @ rows.T if wide else rows.T @ rows)
    strongest = np.flatnonzero(squares > 1e-12 * squares[-1])[::-1][:count]
    squares, vectors = squares[strongest], vectors[:, strongest]
    axes = rows.T @ vectors / np.sqrt(squares) if wide else vectors
    shares = np.zeros((owners.max() + 1, len(squares)))
    np.add.at(shares, owners, (rows @ axes) ** 2 / squares)
    shared, kind = shares.max(0) <= LARGEST_SHARE, centred.dtype
    return axes.T[shared].astype(kind, "C"), (squares[shared] / len(rows)).astype(kind)
