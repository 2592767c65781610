"""List the files of a dataset directory, and match label files to images."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import ParseError

from yaml import YAMLError

from sprayerd.datasets.images import IMAGE_SUFFIXES
from sprayerd.errors import SprayerError

MAX_FILE_COUNT = 1_000_000
MAX_DEPTH = 12
MAX_LABEL_BYTES = 1_000_000_000
MASK_SUFFIX = "_mask"
PARENT_SEARCH_DEPTH = 2  # `images/val` has its class list two levels up
SPLIT_NAME_PATTERN = re.compile(r"(?:obj_|instances_)?(train|val|test)(?:ing|id|idation)?\d*(?:_data)?", re.IGNORECASE)


class DatasetDirectory:
    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise SprayerError(f"{root} is not a directory")
        self.root = Path(os.path.abspath(root))  # noqa: PTH100 - resolving links may separate images from labels
        self.files = sorted(_walk_files(self.root))
        self.images = self.filter_by_suffix(*IMAGE_SUFFIXES)

    def filter_by_suffix(self, *suffixes: str) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() in suffixes]

    def list_search_parents(self) -> list[Path]:
        """Return the ancestors that may contain this split's labels and class names, nearest first."""
        is_split = parse_split_name(self.root.name) or self.root.name.lower() in ("images", "jpegimages")
        return list(self.root.parents)[:PARENT_SEARCH_DEPTH] if is_split else []

    def list_sibling_files(self, *names: str) -> list[Path]:
        """Return the files in the directories called `names` that are siblings of this split or its parent."""
        directories = [
            path for parent in self.list_search_parents() for path in parent.iterdir() if path.name.lower() in names
        ]
        return sorted(file for path in directories if path.is_dir() for file in _walk_files(path))

    def find_metadata_files(self, *patterns: str) -> list[Path]:
        """Return the files matching `patterns` in this directory, or else in the nearest ancestor that has any."""
        for files in (self.files, *(sorted(parent.iterdir()) for parent in self.list_search_parents())):
            if matches := [path for pattern in patterns for path in files if Path(path.name.lower()).match(pattern)]:
                return matches
        return []


class FileStemIndex:
    """Looks up files by stem. Of several matches, it returns the one that shares the most directory names."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths_by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in paths:
            self._paths_by_stem[_normalize_stem(path)].append(path)

    def find(self, reference: Path) -> Path | None:
        split, matches = get_path_split(reference), self._paths_by_stem.get(_normalize_stem(reference), ())
        return find_nearest_path(
            [path for path in matches if split is None or get_path_split(path) in (None, split)], reference
        )


def pair_label_files(images: Sequence[Path], label_files: Iterable[Path]) -> dict[Path, Path]:
    """Require a mutual nearest match, so that an unlabelled image never gets another directory's labels."""
    image_index, label_index = FileStemIndex(images), FileStemIndex(label_files)
    return {image: path for image in images if (path := label_index.find(image)) and image_index.find(path) == image}


def find_nearest_path(paths: Iterable[Path], reference: Path) -> Path | None:
    directories = set(reference.parent.parts)
    return max(
        paths, key=lambda path: (len(directories.intersection(path.parent.parts)), -len(path.parts)), default=None
    )


def _normalize_stem(path: Path) -> str:
    return path.stem.casefold().removesuffix(MASK_SUFFIX)


def collect_image_paths(paths: Iterable[Path]) -> list[Path]:
    """Return the files in `paths`, with each directory expanded recursively to its images."""
    files = []
    for path in paths:
        if not path.exists():
            raise SprayerError(f"{path} does not exist")
        if not (matches := DatasetDirectory(path).images if path.is_dir() else [path]):
            raise SprayerError(f"{path} contains no images (JPEG, PNG, HEIC, BMP, TIFF or WebP)")
        files += matches
    return files


def parse_label_path(text: str) -> Path:
    """Convert a POSIX or Windows path from a label file to a relative path."""
    return Path(
        *(part for part in PureWindowsPath(text.strip()).parts if not part.endswith(("\\", ":")) and part != "..")
    )


def parse_split_name(name: str) -> str | None:
    match = SPLIT_NAME_PATTERN.fullmatch(name)
    return match[1].lower() if match else None


def get_path_split(path: Path, max_depth: int = 3) -> str | None:
    """Return "train", "val" or "test" if one of the nearest `max_depth` parent directories names a split."""
    return next(filter(None, map(parse_split_name, path.parent.parts[::-1][:max_depth])), None)


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_LABEL_BYTES:
        raise SprayerError(f"{path} is larger than {MAX_LABEL_BYTES // 10**9} GB; split it")
    return path.read_bytes()


def read_lines(path: Path) -> list[str]:
    with wrap_parse_errors(path):
        return [line.strip() for line in read_bytes(path).decode("utf-8-sig").splitlines()]


@contextmanager
def wrap_parse_errors(location: Path | str) -> Iterator[None]:
    """Convert parsing exceptions to a `SprayerError` that names `location`."""
    try:
        yield
    except KeyError as error:
        raise SprayerError(f"{location} is malformed: {error} is missing") from None
    except UnicodeDecodeError:
        raise SprayerError(f"{location} is not UTF-8 text; save it as UTF-8") from None
    except (
        ArithmeticError,
        AttributeError,
        IndexError,
        ParseError,
        RecursionError,
        TypeError,
        ValueError,
        YAMLError,
    ) as error:
        raise SprayerError(f"{location} is malformed: {error}") from None


def _walk_files(root: Path) -> Iterator[Path]:
    file_count, visited_paths = 0, set()
    for parent, directories, names in os.walk(root, followlinks=True):
        current_directory = Path(parent)
        if current_directory.resolve() in visited_paths:
            directories.clear()
            continue
        visited_paths.add(current_directory.resolve())
        file_count += len(names)
        if file_count > MAX_FILE_COUNT or len(current_directory.parts) - len(root.parts) > MAX_DEPTH:
            raise SprayerError(
                f"{root} has more than {MAX_FILE_COUNT:,} files or {MAX_DEPTH} levels; specify the dataset itself"
            )
        directories[:] = sorted(name for name in directories if not name.startswith((".", "__MACOSX")))
        yield from (current_directory / name for name in names if not name.startswith("."))
