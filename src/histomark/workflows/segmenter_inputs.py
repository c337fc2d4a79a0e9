"""What the `segmenter` commands share: their slides, annotations and options."""

from collections.abc import Iterable
from pathlib import Path

from histomark.cytology.stains import Stains, default_stains
from histomark.cytology.survey import survey_slide
from histomark.cytology.untrained import UntrainedFinder
from histomark.runtime.errors import InputError
from histomark.runtime.files import read_json
from histomark.runtime.fingerprints import file_digest, file_stamps, fingerprint
from histomark.segmenters.markup_files import MarkupReader
from histomark.slides.annotations import regions_file
from histomark.slides.reader import Slide
from histomark.slides.sources import SlideSource, slide_files


def class_list(classes: str | Iterable[str | int]) -> tuple[str, ...]:
    """Class names or mask values, given singly or with commas between them."""
    given = [classes] if isinstance(classes, str) else map(str, classes)
    return tuple(name.strip() for names in given for name in names.split(",") if name.strip())


def slide_key(source: SlideSource, files: Iterable[Path], reader: MarkupReader) -> str:
    """A digest of a slide, its annotation files and how they are read."""
    regions = [regions_file(reader.regions, source.name)] if reader.regions else []
    digests = [(path.name, file_digest(path)) for path in (*files, *regions)]
    options = [reader.task, reader.outlines, reader.classes, reader.complete, reader.unlabelled]
    return fingerprint(file_stamps(slide_files(source)), source.mpp, digests, options)


def is_saved(record: Path, value: str, key: str = "fingerprint") -> bool:
    """Whether a slide's saved record is whole, and holds this value."""
    try:
        return bool(read_json(record)[key] == value)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def check_tumour_options(reader: MarkupReader, **others: bool) -> None:
    """Refuse the U-Nets' options, which the tile classifier would ignore."""
    if reader != MarkupReader("tumour", classes=reader.classes) or any(others.values()):
        raise InputError(
            "The tumour classifier trains on one folder of outlines, and takes none of --outlines, "
            "--complete, --unlabelled, --regions and --allow-seen."
        )


def nothing_marked(task: str) -> InputError:
    """The error for annotations in which nothing counts for the task."""
    return InputError(
        f"The annotated areas hold no {task}. Check that the files belong to these slides, and "
        "name the classes that count with --classes."
    )


def slide_stains(slide: Slide, finder: UntrainedFinder) -> Stains:
    """The published stain vectors, with the white point that `score` would give the slide."""
    return survey_slide(slide, finder.stain, default_stains(finder.stain)).stains
