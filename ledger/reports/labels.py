"""Greedy placement of a scatter plot's labels, so that none overlaps another label, a mark or a leader line."""

import math
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# In pixels, for an 11 px monospace font. The SVG attribute `textLength` enforces the width in any font.
CHARACTER_WIDTH = 6.6
LINE_HEIGHT = 15
MAX_LABEL_LENGTH = 36  # characters
# The candidate positions: at each distance from the mark in turn, each direction as (x, y), with y pointing down.
DISTANCES = (7, 20, 36, 56, 80, 110, 150)
DIRECTIONS = ((1, 0), (-1, 0), (1, -1), (-1, 1), (1, 1), (-1, -1), (0, -1), (0, 1))
LEADER_SAMPLE_SPACING = 4


class Box(NamedTuple):
    """An axis-aligned rectangle, in pixels."""

    left: float
    top: float
    right: float
    bottom: float

    def intersects(self, other: "Box") -> bool:
        """Return whether the interiors of this box and `other` intersect."""
        overlaps_horizontally = self.left < other.right and other.left < self.right
        return overlaps_horizontally and self.top < other.bottom and other.top < self.bottom

    def contains(self, other: "Box") -> bool:
        """Return whether `other` is entirely within this box."""
        fits_horizontally = self.left <= other.left and other.right <= self.right
        return fits_horizontally and self.top <= other.top and other.bottom <= self.bottom


class Anchor(NamedTuple):
    """The center of a mark, and the text of its label."""

    x: float
    y: float
    text: str


class Label(NamedTuple):
    """A placed label. `leader_end` is where a line from its mark meets it, or None if it is adjacent to the mark."""

    text: str
    box: Box
    leader_end: tuple[float, float] | None


def _shorten_text(text: str) -> str:
    """Elide the middle of a long `text`, because similar names usually differ at an end."""
    text = " ".join(text.split())
    half_length = MAX_LABEL_LENGTH // 2
    return text if len(text) <= MAX_LABEL_LENGTH else f"{text[: half_length - 1]}…{text[-half_length:]}"


def _measure_width(text: str) -> float:
    return CHARACTER_WIDTH * sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _iterate_candidates(anchor: Anchor) -> Iterator[Label]:
    text = _shorten_text(anchor.text)
    width = _measure_width(text)
    for distance in DISTANCES:
        for x_sign, y_sign in DIRECTIONS:
            x = anchor.x + x_sign * distance
            y = anchor.y + y_sign * distance / math.hypot(x_sign, y_sign)
            left = round(x + (x_sign - 1) * width / 2, 1)
            top = round(y + (y_sign - 1) * LINE_HEIGHT / 2, 1)
            box = Box(left, top, round(left + width, 1), top + LINE_HEIGHT)
            yield Label(text, box, None if distance == DISTANCES[0] else (round(x, 1), round(y, 1)))


def _sample_leader(anchor: Anchor, label: Label) -> list[Box]:
    """Return small boxes along the leader line of `label`."""
    end_x, end_y = label.leader_end or (anchor.x, anchor.y)
    count = math.ceil(math.hypot(end_x - anchor.x, end_y - anchor.y) / LEADER_SAMPLE_SPACING)
    fractions = [index / count for index in range(count)]
    points = [(anchor.x + (end_x - anchor.x) * part, anchor.y + (end_y - anchor.y) * part) for part in fractions]
    return [Box(x - 1, y - 1, x + 1, y + 1) for x, y in points]


def place_labels(anchors: Sequence[Anchor], marks: Sequence[Box], bounds: Box) -> list[Label | None]:
    """Return a label for each of `anchors`, or None where no position is free.

    Args:
        anchors: In order of priority.
        marks: The areas that no label may cover.
        bounds: The area that must contain every label.
    """
    obstacles = list(marks)
    label_boxes: list[Box] = []

    def is_free(anchor: Anchor, label: Label) -> bool:
        if not bounds.contains(label.box) or any(map(label.box.intersects, [*label_boxes, *obstacles])):
            return False
        return not any(sample.intersects(box) for sample in _sample_leader(anchor, label) for box in label_boxes)

    labels = []
    for anchor in anchors:
        label = next((candidate for candidate in _iterate_candidates(anchor) if is_free(anchor, candidate)), None)
        if label:
            box = label.box
            label_boxes.append(box._replace(left=box.left - CHARACTER_WIDTH, right=box.right + CHARACTER_WIDTH))
            obstacles += _sample_leader(anchor, label)
        labels.append(label)
    return labels
