"""The view models of the HTML report: chart axes, KL charts, heatmaps of units and the attestation matrix."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from tessera.ledger.reports.labels import Anchor, Box, Label, place_labels
from tessera.ledger.sql.rows import Row

MIN_LOG_VALUE = 1e-9  # an axis clamps smaller values to this
AXIS_PADDING = 0.1  # at each end, as a fraction of the data's range
MIN_AXIS_DECADES = 0.04  # about 10%, so that a single value has a nonzero range
MAX_TICK_COUNT = 8
NEGLIGIBLE_KL = 1e-6  # a lower KL, such as the source's own, does not extend the axis, and is drawn at its end
MARK_RADIUS = 5
# Pixel coordinates within the SVG elements of report.html.
PLOT_AREA = Box(left=64, top=10, right=1150, bottom=360)
RATIO_AXIS_PIXELS = (4, 136)


def _apply_scale(value: float) -> float:
    return math.log10(max(value, MIN_LOG_VALUE))


def _list_linear_ticks(low: float, high: float) -> list[float]:
    """Return the multiples of the smallest step of 1, 2 or 5 times a power of ten that gives few enough ticks."""
    min_step = (high - low) / MAX_TICK_COUNT
    steps = (factor * 10.0 ** math.floor(math.log10(min_step)) for factor in (1, 2, 5, 10))
    step = next(step for step in steps if step >= min_step)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


@dataclass(frozen=True)
class Axis:
    """A logarithmic mapping from data values to pixel coordinates.

    Attributes:
        low: The base-10 logarithm of the value at `start_pixel`.
        high: The same for `stop_pixel`.
    """

    low: float
    high: float
    start_pixel: float
    stop_pixel: float

    @classmethod
    def from_values(cls, values: Iterable[float], pixel_range: tuple[float, float]) -> Self:
        """Fit an axis to `values`, with padding, and map it to `pixel_range`."""
        scaled_values = list(map(_apply_scale, values))
        low = min(scaled_values)
        high = max(scaled_values)
        padding = AXIS_PADDING * max(high - low, MIN_AXIS_DECADES)
        return cls(low - padding, high + padding, *pixel_range)

    def to_pixel(self, value: float) -> float:
        """Return the pixel coordinate of `value`, clamped to the axis, to one decimal place."""
        fraction = (_apply_scale(value) - self.low) / (self.high - self.low)
        return round(self.start_pixel + min(max(fraction, 0), 1) * (self.stop_pixel - self.start_pixel), 1)

    def compute_ticks(self) -> list[float]:
        """Return round tick values within the axis."""
        if self.high - self.low < 1:
            return _list_linear_ticks(10**self.low, 10**self.high)
        exponents = range(math.floor(self.low), math.ceil(self.high))
        factors = (1, 2, 5) if self.high - self.low < 3 else (1,)
        ticks = (factor * 10.0**exponent for exponent in exponents for factor in factors)
        return [tick for tick in ticks if self.low <= math.log10(tick) <= self.high]


def build_ratio_axis(verdicts: Iterable[Row]) -> Axis:
    """Return an axis that spans 1 and the KL ratio's confidence interval in each row of the `verdicts` view."""
    bounds = (verdict[column] for verdict in verdicts for column in ("ratio_low", "ratio_high"))
    return Axis.from_values([1, *filter(None, bounds)], RATIO_AXIS_PIXELS)


class Mark(NamedTuple):
    """A point in pixel coordinates. Its confidence interval extends from `low_y` up to `high_y`."""

    point: Row
    x: float
    y: float
    low_y: float
    high_y: float
    label: Label | None = None


def _format_label(point: Row) -> str:
    """Put the first alias before the name, and state a KL that is below the axis."""
    prefix = f"{point['aliases'][0]}: " if point["aliases"] else ""
    suffix = f", KL {point['kl_mean']:.1g}" if point["kl_mean"] <= NEGLIGIBLE_KL else ""
    return f"{prefix}{point['name']}{suffix}"


def _label_marks(marks: list[Mark]) -> list[Mark]:
    boxes = [
        Box(mark.x - MARK_RADIUS, mark.y - MARK_RADIUS, mark.x + MARK_RADIUS, mark.y + MARK_RADIUS) for mark in marks
    ]
    boxes += [Box(mark.x - 1, mark.high_y, mark.x + 1, mark.low_y) for mark in marks]
    anchors = [Anchor(mark.x, mark.y, _format_label(mark.point)) for mark in marks]
    labels = place_labels(anchors, boxes, PLOT_AREA)
    return [mark._replace(label=label) for mark, label in zip(marks, labels, strict=True)]


@dataclass(frozen=True)
class KlChart:
    """A scatter plot of KL against file size in MB.

    Attributes:
        marks: Smallest first.
        domains: The names of the text's domains.
    """

    marks: list[Mark]
    size_axis: Axis
    kl_axis: Axis
    domains: list[str]

    @classmethod
    def from_rows(cls, points: list[Row]) -> Self:
        """Lay out `points`, rows of `queries.fetch_points`. They must share a teacher and a text to be comparable."""
        megabytes = [point["file_bytes"] / 1e6 for point in points]
        size_axis = Axis.from_values(megabytes, (PLOT_AREA.left, PLOT_AREA.right))
        kl_columns = ("kl_mean", "kl_low", "kl_high")
        kl_values = [point[column] for point in points for column in kl_columns if (point[column] or 0) > NEGLIGIBLE_KL]
        kl_pixels = (PLOT_AREA.bottom, PLOT_AREA.top)
        kl_axis = Axis.from_values(kl_values or [NEGLIGIBLE_KL], kl_pixels)

        marks = []
        # Labels go first to what is served, then to baselines, the frontier, and the latest.
        for point in sorted(
            points, key=lambda row: (not row["aliases"], row["kind"] != "external", not row["optimal"])
        ):
            y, low_y, high_y = (kl_axis.to_pixel(point[column] or point["kl_mean"]) for column in kl_columns)
            marks.append(Mark(point, size_axis.to_pixel(point["file_bytes"] / 1e6), y, low_y, high_y))
        domains = dict.fromkeys(domain for point in points for domain in point["domains"])
        return cls(sorted(_label_marks(marks), key=lambda mark: (mark.x, -mark.y)), size_axis, kl_axis, list(domains))


@dataclass(frozen=True)
class UnitHeatmap:
    """One checkpoint's units by projection and layer.

    Attributes:
        receipt: The id of its `encode` receipt.
        cells: Rows of `queries.fetch_unit_cells`, keyed by (projection, layer).
        unlayered_cells: The rows of the units outside the layers, such as the LM head.
    """

    checkpoint: str
    receipt: str
    cells: dict[tuple[str, int], Row]
    unlayered_cells: list[Row]
    projections: list[str]
    layers: list[int]

    @classmethod
    def from_rows(cls, rows: list[Row]) -> Self:
        """Arrange the `rows` of one checkpoint."""
        cells = {(row["projection"], row["layer"]): row for row in rows if row["layer"] is not None}
        return cls(
            checkpoint=rows[0]["checkpoint"],
            receipt=rows[0]["receipt"],
            cells=cells,
            unlayered_cells=[row for row in rows if row["layer"] is None],
            projections=sorted({projection for projection, _ in cells}),
            layers=sorted({layer for _, layer in cells}),
        )


def format_serving_label(row: Row) -> str:
    """Name the serving configuration of a `row` that has the columns of the `rungs` view."""
    parts = [row[column] for column in ("engine", "mode", "execution", "architecture")]
    if (row["ranks"] or 1) > 1:
        parts.append(f"{row['ranks']} ranks")
    return ", ".join(filter(None, parts)) or "not served"


@dataclass(frozen=True)
class AttestationMatrix:
    """A table with a row for each (model, rung) and a column for each serving configuration.

    Attributes:
        cells: The standings, keyed by (model, rung, column label). Those in one cell differ in policy, encoder or
            library versions.
    """

    cells: dict[tuple[str, str, str], list[Row]]
    row_keys: list[tuple[str, str]]
    column_labels: list[str]

    @classmethod
    def from_rows(cls, rows: Iterable[Row]) -> Self:
        """Arrange `rows` of the `rungs` view, sorted by model and rung."""
        cells = defaultdict(list)
        for row in sorted(rows, key=lambda row: (row["model"], row["rung"])):
            cells[row["model"], row["rung"], format_serving_label(row)].append(row)
        return cls(
            cells=dict(cells),
            row_keys=list(dict.fromkeys((model, rung) for model, rung, _ in cells)),
            column_labels=sorted({label for _, _, label in cells}),
        )
