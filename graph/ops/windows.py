"""The geometry of a sliding window, from ONNX's attributes."""

from collections.abc import Sequence
from typing import Any

from attrs import frozen

from graph import dims
from graph.dims import Dim, Shape
from graph.errors import ShapeError
from graph.ops.common import check_choice


@frozen
class Window:
    taps: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape

    @property
    def extents(self) -> list[Dim]:
        return [(taps - 1) * dilation + 1 for taps, dilation in zip(self.taps, self.dilations, strict=True)]

    @property
    def geometry(self) -> dict[str, Any]:
        """The attributes of `conv` and `pool`."""
        return {name: getattr(self, name) for name in ("strides", "dilations", "before", "after")}


def halves(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    """Shares out padding between the two ends of an axis."""
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def read_window(
    sizes: Shape,
    taps: Sequence[Dim],
    *,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
) -> Window:
    """The window over spatial axes of the given sizes."""
    check_choice("auto_pad", auto_pad or "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    rank = len(sizes)
    strides, dilations = (tuple(given or [1] * rank) for given in (strides, dilations))
    pads = tuple(pads if pads and auto_pad != "VALID" else [0] * 2 * rank)
    if not 0 < rank == len(taps) == len(strides) == len(dilations) == len(pads) / 2:
        raise ShapeError(f"the kernel, strides, dilations and pads must each cover {rank} spatial axes")
    if min(*strides, *dilations) < 1:
        raise ShapeError("strides and dilations must be positive")
    window = Window(tuple(taps), strides, dilations, pads[:rank], pads[rank:])
    if not auto_pad.startswith("SAME"):
        return window
    totals = (
        dims.maximum((dims.ceildiv(size, stride) - 1) * stride + extent - size, 0)
        for size, stride, extent in zip(sizes, strides, window.extents, strict=True)
    )
    before, after = zip(*(halves(total, auto_pad) for total in totals), strict=True)
    return Window(window.taps, strides, dilations, before, after)
