"""Charts, as RGB arrays. They use no global state of matplotlib's and need no display."""

import warnings
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from sklearn.metrics import roc_curve


def graded(values: np.ndarray, name: str = "coolwarm") -> np.ndarray:
    """(..., 3) uint8 colours for values from 0 to 1."""
    return np.asarray(matplotlib.colormaps[name](np.asarray(values, float), bytes=True)[..., :3])


def palette(count: int) -> np.ndarray:
    """(count, 3) uint8 colours that are easy to tell apart."""
    if count > 20:
        return graded(np.linspace(0, 1, count), "turbo")
    return graded((np.r_[0:20:2, 1:20:2][:count] + 0.5) / 20, "tab20")


def _axes(width: float = 4.6, height: float = 4.0) -> Axes:
    return Figure((width, height), dpi=150, layout="constrained").subplots()


def _pixels(axes: Axes) -> np.ndarray:
    figure = axes.get_figure(root=True)
    assert figure is not None
    for text in figure.findobj(Text):
        text.set_parse_math(False)  # A user's `$` is not mathematics.
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of letters that the font lacks.
        canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def confusion_chart(matrix: Sequence[Sequence[int]], classes: Sequence[str]) -> np.ndarray:
    axes, counts = _axes(), np.array(matrix)
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(count), ha="center", va="center", color=colour)
    axes.set_xticks(range(len(classes)), classes, rotation=45 * (len(classes) > 3))
    axes.set_yticks(range(len(classes)), classes)
    axes.set(xlabel="Predicted", ylabel="Label")
    return _pixels(axes)


def roc_chart(curves: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """A curve for each name, from its (truth, score)."""
    axes = _axes()
    axes.plot([0, 1], [0, 1], ":", color="grey")
    drawn = {name: pair for name, pair in curves.items() if 0 < pair[0].mean() < 1}
    axes.legend([axes.plot(*roc_curve(*pair)[:2])[0] for pair in drawn.values()], list(drawn), loc="lower right")
    axes.set(xlabel="1 − specificity", ylabel="Sensitivity", aspect="equal")
    return _pixels(axes)


def interval_chart(rows: Mapping[str, tuple[float, Sequence[float]]], label: str) -> np.ndarray:
    """A point and its interval for each name."""
    axes = _axes(7, 1 + 0.35 * len(rows))
    for line, (value, ends) in enumerate(rows.values()):
        axes.plot(ends, [line, line], color="C0")
        axes.plot(value, line, "o", color="C0")
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(xlabel=label, ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.3)
    return _pixels(axes)


def scatter_chart(groups: Mapping[str, np.ndarray]) -> np.ndarray:
    """(N, 2) points for each name, drawn in a mixed order so that no group hides another."""
    axes, points, colours = _axes(), np.concatenate(list(groups.values())), palette(len(groups)) / 255
    order = np.random.default_rng(0).permutation(len(points))
    own = np.repeat(colours, [len(group) for group in groups.values()], axis=0)
    axes.scatter(points[order, 0], points[order, 1], c=own[order], s=np.clip(8000 / len(points), 3, 20), linewidths=0)
    axes.legend([axes.plot([], "o", color=colour)[0] for colour in colours], list(groups))
    axes.set(xticks=[], yticks=[])
    return _pixels(axes)


def curve_chart(curves: Mapping[str, Sequence[tuple[float, float]]]) -> np.ndarray:
    """A panel of (step, value) points for each name, side by side."""
    panels = []
    for name, points in curves.items():
        axes = _axes(3.2, 2.4)
        axes.plot(*np.transpose(points), ".-" if len(points) < 30 else "-")
        axes.set(xlabel="Step", title=name.replace("/", " ").replace("_", " "))
        panels.append(_pixels(axes))
    return np.hstack(panels)


def colour_key(ticks: Mapping[float, str], label: str) -> np.ndarray:
    """The bar of `graded`, with words at some values."""
    axes = _axes(5, 0.9)
    axes.imshow(graded(np.linspace(0, 1, 256))[None], extent=(0, 1, 0, 1), aspect="auto")
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set(xlabel=label, yticks=[])
    return _pixels(axes)


def share_chart(shares: Mapping[str, np.ndarray], colours: np.ndarray) -> np.ndarray:
    """A stacked bar of numbered shares for each name."""
    axes = _axes(7, 0.9 + 0.45 * len(shares))
    for line, own in enumerate(shares.values()):
        bars = axes.barh(line, own, left=own.cumsum() - own, color=colours / 255)
        axes.bar_label(bars, [str(i) * (share > 0.02) for i, share in enumerate(own.tolist(), 1)], label_type="center")
    axes.set_yticks(range(len(shares)), list(shares))
    axes.set(xlabel="Share of the tiles", xlim=(0, 1))
    return _pixels(axes)
