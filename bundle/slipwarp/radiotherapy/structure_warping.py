"""Carries structures: closed contours are drawn anew on the destination's slices, and points are moved."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from scipy import ndimage

from slipwarp.data.dicom import Slice
from slipwarp.geometry import Grid, Image
from slipwarp.radiotherapy.route import Route
from slipwarp.radiotherapy.solid import Solid
from slipwarp.radiotherapy.structures import CLOSED, CLOSED_XOR, OPEN, POINT, Contour, Structure
from slipwarp.radiotherapy.tracing import outlines

_PROBES = 2000
_MARGIN_MM = 6.0
_VOXELS_AT_ONCE = 1 << 21
_MOST_LABELS = 1000


@dataclass(frozen=True, eq=False)
class Shape:
    """A structure on its way. `solid` builds its volume, if it has one, and `landings_mm` is where that will lie."""

    structure: Structure
    solid: Callable[[], Solid] | None
    landings_mm: np.ndarray
    marks: Sequence[Contour] = ()


def shapes_of_contours(route: Route, structures: Sequence[Structure], on_its_slices: bool) -> list[Shape]:
    def solid_of(structure: Structure, closed: list[np.ndarray]) -> Callable[[], Solid] | None:
        def build() -> Solid:
            xor = any(contour.kind == CLOSED_XOR for contour in structure.contours)
            try:
                return Solid.from_contours(closed, route.source_grid, on_its_slices, xor)
            except ValueError as error:
                raise ValueError(f"in '{structure.name}', {error}") from error

        return build if closed else None

    closed = [[c.points_mm for c in s.contours if c.is_closed and _is_polygon(c.points_mm)] for s in structures]
    marks = [[c for c in structure.contours if not c.is_closed] for structure in structures]
    landings = _pushed(route, [*map(_probes, closed), *(mark.points_mm for own in marks for mark in own)])
    moved = iter(landings[len(structures) :])
    return [
        Shape(s, solid_of(s, polygons), place, [Contour(POINT if m.kind == POINT else OPEN, next(moved)) for m in own])
        for s, polygons, own, place in zip(structures, closed, marks, landings, strict=False)
    ]


def shapes_of_labels(route: Route, labels: Image, names: dict[int, str]) -> list[Shape]:
    """One for each value but 0."""
    values = labels.values
    low, high = (bound.item() for bound in values.aminmax())  # A tensor would wrap 2**16 into its own type.
    if low < 0 or high >= 2**16 or (values.is_floating_point() and values.frac().any()):
        raise ValueError(
            "its values are not whole numbers from 0 to 65535, and of images only a label map becomes DICOM"
        )
    boxes = {value: box for value, box in enumerate(ndimage.find_objects(values.int().numpy()), 1) if box}
    if not 0 < len(boxes) <= _MOST_LABELS:
        raise ValueError(f"it holds {len(boxes)} labels, and an RTSTRUCT is made from 1 to {_MOST_LABELS}")

    def solid_of(part: Image, value: int) -> Callable[[], Solid]:
        return lambda: Solid.from_mask(Image(part.values == value, part.grid))

    parts = {value: labels.cropped(box) for value, box in boxes.items()}
    inside = (part.grid.to_world(_probes([(part.values == value).nonzero().numpy()])) for value, part in parts.items())
    return [
        Shape(Structure(value, names.get(value, "")[:64] or f"Label {value}", ()), solid_of(part, value), place)
        for (value, part), place in zip(parts.items(), _pushed(route, list(inside)), strict=True)
    ]


def redrawn(route: Route, shape: Shape) -> Structure:
    contours: list[Contour] = []
    if shape.solid:
        solid, corners = shape.solid(), _corners(route, shape)
        planes = list(_planes(route))
        for plane, image in planes:
            contours += [Contour(CLOSED, points, image) for points in _traced(route, solid, plane, corners)]
        if not contours:
            contours = _on_nearest_plane(route, solid, planes, corners, shape.landings_mm.mean(0))
    return replace(shape.structure, contours=[*contours, *shape.marks])


def filled(route: Route, shape: Shape) -> Image:
    """The destination's voxels whose centres lie within the structure."""
    grid = route.field.grid
    mask = torch.zeros(grid.shape[::-1], dtype=torch.bool).permute(2, 1, 0)
    if shape.solid:
        solid, indices = shape.solid(), grid.to_index(_corners(route, shape))
        low, high = (np.clip(bound, 0, grid.shape).astype(int) for bound in (indices.min(0), indices.max(0) + 1))
        depth = max(1, _VOXELS_AT_ONCE // (grid.shape[0] * grid.shape[1]))
        for start in range(low[2], high[2], depth) if (high > low).all() else ():
            slab = mask[low[0] : high[0], low[1] : high[1], start : min(start + depth, high[2])]
            slab[:] = torch.from_numpy(solid.pulled(route.field, grid.reindexed(slab.shape, (*low[:2], start))) > 0)
    return Image(mask, grid)


def share_outside(route: Route, shape: Shape) -> float:
    """Of the structure's outline and points, more than a voxel beyond the destination."""
    grid = route.field.grid
    indices = grid.to_index(np.concatenate([shape.landings_mm, *(mark.points_mm for mark in shape.marks)]))
    return ((indices < -1) | (indices > grid.shape)).any(1).sum() / max(len(indices), 1)


def _is_polygon(points: np.ndarray) -> bool:
    spokes = points - points[0]
    return bool(np.abs(np.cross(spokes[:-1], spokes[1:])).sum() > 1e-6)


def _probes(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Some points from all over, and the outermost."""
    if not parts:
        return np.empty((0, 3))
    points = np.concatenate(parts)
    return np.r_[points[:: len(points) // _PROBES + 1], points[points.argmin(0)], points[points.argmax(0)]]


def _pushed(route: Route, groups: list[np.ndarray]) -> list[np.ndarray]:
    """In one call, as inverting a field takes preparation."""
    points = np.concatenate(groups)
    return np.split(route.push_points(points) if len(points) else points, np.cumsum([len(g) for g in groups])[:-1])


def _corners(route: Route, shape: Shape) -> np.ndarray:
    """Of a box that holds the carried structure, along the destination's axes."""
    grid = route.field.grid
    indices = grid.to_index(shape.landings_mm)
    margin = (_MARGIN_MM + route.source_grid.spacing_mm.max()) / grid.spacing_mm + 0.1 * np.ptp(indices, axis=0)
    return grid.to_world(list(product(*zip(indices.min(0) - margin, indices.max(0) + margin, strict=True))))


def _planes(route: Route) -> Iterator[tuple[Grid, Slice | None]]:
    """The destination's slices where their headers place them, or its axial planes."""
    if route.scan:
        for one in route.scan.slices:
            direction = np.c_[one.axes.T, np.cross(*one.axes)]
            yield Grid.regular((*one.size, 1), [*one.pixel_mm, 1], one.origin_mm, direction), one
    else:
        grid = route.field.grid.axial().permuted((2, 1, 0))
        yield from ((grid.reindexed((*grid.shape[:2], 1), (0, 0, k)), None) for k in range(grid.shape[2]))


def _traced(route: Route, solid: Solid, plane: Grid, corners: np.ndarray) -> list[np.ndarray]:
    indices = plane.to_index(corners)
    low, high = (
        np.maximum(indices.min(0), [-0.5, -0.5, 0]),
        np.minimum(indices.max(0), [*np.add(plane.shape[:2], -0.5), 0]),
    )
    if (low > high).any() or (low == high)[:2].any():
        return []
    counts = np.ceil((high - low) * plane.spacing_mm / solid.pixel_mm).astype(int)
    window = plane.reindexed(counts + 1, low, np.r_[(high - low)[:2] / counts[:2], 1])
    depths = solid.pulled(route.field, window)[..., 0]
    return [window.to_world(np.pad(outline, ((0, 0), (0, 1)))) for outline in outlines(depths)]


def _on_nearest_plane(
    route: Route, solid: Solid, planes: list[tuple[Grid, Slice | None]], corners: np.ndarray, centre_mm: np.ndarray
) -> list[Contour]:
    """A structure thinner than a slice may fall between two. Its middle is then drawn on the nearer."""
    offsets = [plane.to_index(centre_mm)[2] * plane.voxel_edges_mm[:, 2] for plane, _ in planes]
    nearest = int(np.linalg.norm(offsets, axis=1).argmin())
    (plane, image), offset, grid = planes[nearest], offsets[nearest], route.field.grid
    if (np.abs(grid.to_index(centre_mm) - grid.to_index(grid.centre_mm)) > np.divide(grid.shape, 2)).any():
        return []
    through = plane.reindexed(plane.shape, (0, 0, plane.to_index(centre_mm)[2]))
    return [Contour(CLOSED, points - offset, image) for points in _traced(route, solid, through, corners)]
