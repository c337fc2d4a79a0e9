"""The options for tissue microarrays."""

from dataclasses import KW_ONLY

from histomark.errors import InputError
from histomark.options.declare import MaybeTable, Options, option


class Arrays(Options):
    _: KW_ONLY
    tma: MaybeTable = option(
        None,
        "Treat each slide as a tissue microarray with this map: a spreadsheet with a patient in "
        "each core's place, or a folder of maps that are named after the slides.",
        "Slides",
        metavar="MAP",
    )
    tma_turn: int = option(
        0,
        "Turn the map clockwise by 90, 180 or 270 degrees, to lie as the scan does.",
        "Slides",
        metavar="DEGREES",
    )
    tma_mirror: bool = option(False, "Mirror the map left to right, before any turn.", "Slides")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tma_turn not in (0, 90, 180, 270):
            raise InputError(f"--tma-turn is {self.tma_turn}. Give 0, 90, 180 or 270.")
        if self.tma is None and (self.tma_turn or self.tma_mirror):
            raise InputError("--tma-turn and --tma-mirror move a map, so give it with --tma.")
