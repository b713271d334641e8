"""Reads a COCO annotation file, and finds each row's image in it."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from autotune.data.kept import FILE_NAME
from autotune.data.relevance import ids_of
from autotune.data.rows import Rows
from autotune.data.text import open_text
from autotune.errors import BadInput
from autotune.study.arrays import Array

IMAGE_COLUMNS = (FILE_NAME, "file_name", "image_id")
MOST_BYTES = 2**30


@dataclass(frozen=True)
class Annotations:
    categories: dict[int, str]  # each one's name, by its id
    sizes: Array  # the width and the height of each row's image
    boxes: list[Array]  # for each row: x, y, width, height, category, and 1 for a crowd


def read_annotations(path: Path, rows: Rows, place: str) -> Annotations:
    fix = "give a file with COCO's lists of images, annotations and categories"
    try:
        if path.stat().st_size > MOST_BYTES:
            raise BadInput(place, f"{path.name} is over 1 GB", "keep a sample of its images")
        with open_text(path) as file:
            document = json.load(file)
        categories = {int(each["id"]): str(each["name"]) for each in document["categories"]}
        images = {str(image["id"]): image for image in document["images"]}
        sizes = {key: (float(im["width"]), float(im["height"])) for key, im in images.items()}
        names = {key: str(image.get("file_name", key)) for key, image in images.items()}
        boxes: dict[str, list[list[float]]] = {key: [] for key in images}
        for each in document["annotations"]:
            x, y, width, height = map(float, each["bbox"])
            category, crowd = int(each["category_id"]), int(each.get("iscrowd") or 0)
            if not np.isfinite([x, y, width, height]).all():
                raise ValueError(f"annotation {each.get('id')} has a box that is not finite")
            if category not in categories or str(each["image_id"]) not in images:
                raise ValueError(f"annotation {each.get('id')} names an unlisted image or category")
            boxes[str(each["image_id"])].append([x, y, width, height, category, crowd])
    except OSError as error:
        cause = f"cannot read {path}: {error.strerror}"
        raise BadInput(place, cause, "give its path from the study's folder") from None
    except KeyError as error:
        raise BadInput(place, f"{path.name} has an entry without {error}", fix) from None
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise BadInput(place, f"{path.name} is not a COCO file: {error}", fix) from None
    keys = _images_of(rows, names, place)
    found = [np.array(boxes[key]).reshape(-1, 6) for key in keys]
    return Annotations(categories, np.array([sizes[key] for key in keys]), found)


def _images_of(rows: Rows, names: dict[str, str], place: str) -> list[str]:
    """Return the id of each row's image: by its id, by its path, or by its file's name alone."""
    if (given := ids_of(rows, IMAGE_COLUMNS)) is None:
        fix = "give a folder of the images, or add a column file_name or image_id"
        raise BadInput(place, f"nothing says which image each row of {rows.source} is", fix)
    by_id = not any(name in rows.cells for name in IMAGE_COLUMNS[:2])
    known: dict[str, list[str]] = {}
    for key, name in names.items():
        for spelling in {key} if by_id else {name, _base(name)}:
            known.setdefault(spelling, []).append(key)
    found = [known.get(name) or known.get(_base(name), []) for name in given]
    for name, keys in zip(given, found, strict=True):
        if len(keys) != 1:
            cause = f"it lists {len(keys) or 'no'} images as '{name}', which is in {rows.source}"
            raise BadInput(place, cause, "list each image once, with any that has no boxes")
    return [keys[0] for keys in found]


def _base(name: str) -> str:
    return PurePosixPath(name.replace("\\", "/")).name
