"""The settings by which a detector's predictions become boxes."""

from typing import NamedTuple

CORNER, CENTER_SIZE, CORNER_SIZE = 1, 2, 3  # As in PriorBoxParameter.CodeType.


class Detection(NamedTuple):
    priors: int
    classes: int
    background: int
    shares_locations: int
    code_type: int
    uses_variances: int
    clips: int  # Whether boxes are cut to the unit square, before their overlaps are measured.
    least_score: float  # Exclusive.
    most_candidates: int  # Of one class in one image, as is the next.
    most_kept: int
    most_overlap: float
    eta: float  # While `most_overlap` is above a half, each kept box multiplies it by this.
