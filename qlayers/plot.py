"""Pictures of states and of what a model does with each token. They need matplotlib, the `plot` extra.

Each function draws on the axes that it is given, or on a new pyplot figure, and returns the figure. Labels are drawn
as they are written: a `$` in a token is never read as mathematics.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qlayers.runtime import checks
from qlayers.states import State
from qlayers.states.arguments import as_density

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("qlayers.plot needs matplotlib: pip install matplotlib", name=error.name) from error

__all__ = ["bloch_sphere", "density_matrix", "token_entropies", "token_phases", "token_weights"]

MAX_DIM = 4096  # of a matrix that is drawn; its pixels alone are 16 million
MAX_TOKENS = 512

_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}

# One number for each token, or several such series by name.
Series = Tensor | Mapping[str, Tensor]


def _array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().to(torch.complex128 if values.is_complex() else torch.float64).numpy(force=True)


def _texts(name: str, texts: Sequence[object], count: int) -> list[str]:
    if isinstance(texts, str):
        raise TypeError(f"{name} must be a list of strings, got one string; split it first")
    if len(texts) != count:
        raise ValueError(f"{name} must have {count} entries, one for each value, got {len(texts)}")
    return [str(text) for text in texts]


def _figure_of(ax: Axes) -> Figure:
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def density_matrix(state: State, labels: Sequence[str] | None = None, *, axes: Sequence[Axes] | None = None) -> Figure:
    """Draw the real and the imaginary part of one state's density matrix, on one colour scale.

    Args:
        state: any kind of state, with no batch axes. A bare tensor is a ket `[D]`.
        labels: names of the D basis states.
        axes: two axes to draw on.

    Example:
        >>> figure = density_matrix(torch.tensor([1, 0, 0, 1j]), ["00", "01", "10", "11"])
        >>> [ax.get_title() for ax in figure.axes[:2]]
        ['Re ρ', 'Im ρ']
    """
    rho = as_density("state", state).detach()
    *batch, dim, _ = rho.shape
    if batch:
        cure = "; wrap a matrix with DensityMatrix.from_dense" if isinstance(state, Tensor) else ""
        raise ValueError(f"state must be one state, got a batch of {batch}: pick one with state[i]{cure}")
    if not 0 < dim <= MAX_DIM:
        raise ValueError(f"state must have a dimension from 1 to {MAX_DIM}, got {dim}; draw a partial_trace of it")
    names = None if labels is None else _texts("labels", labels, dim)
    if axes is not None and len(axes) != 2:
        raise ValueError(f"axes must be two, for the real and the imaginary part, got {len(axes)}")
    matrix = _array(rho.to_dense())
    axes = list(plt.subplots(1, 2, figsize=(7, 3.2), layout="constrained")[1] if axes is None else axes)
    limit = np.abs(matrix[np.isfinite(matrix)]).max(initial=0) or 1
    colours = plt.get_cmap("RdBu_r").with_extremes(bad="black")  # NaN must not pass for zero
    for ax, part, title in zip(axes, (matrix.real, matrix.imag), ("Re ρ", "Im ρ"), strict=True):
        image = ax.imshow(part, cmap=colours, vmin=-limit, vmax=limit)
        ax.set_title(title, **_PLAIN)
        for axis, rotation in ((ax.xaxis, 90), (ax.yaxis, 0)):
            if names is None:
                axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            else:
                axis.set_ticks(range(dim), names, rotation=rotation if max(map(len, names)) > 3 else 0, **_PLAIN)
    _figure_of(axes[0]).colorbar(image, ax=axes)
    return _figure_of(axes[0])


def bloch_sphere(state: State, labels: Sequence[str] | None = None, *, ax: Any = None) -> Figure:
    """Draw qubits as their Bloch vectors (tr ρX, tr ρY, tr ρZ). Pure states lie on the sphere, mixed ones inside.

    Args:
        state: any kind of state of dimension two, with any batch axes.
        labels: one name for each state.
        ax: axes made with `projection="3d"`.

    Example:
        >>> figure = bloch_sphere(torch.tensor([[1, 0], [1, 1j]]), ["north", "east"])
    """
    rho = as_density("state", state).detach()
    if rho.shape[-1] != 2:
        raise ValueError(f"state must have dimension 2, got {rho.shape[-1]}; keep one qubit with partial_trace")
    matrices = _array(rho.to_dense()).reshape(-1, 2, 2)
    coherence, balance = 2 * matrices[:, 1, 0], (matrices[:, 0, 0] - matrices[:, 1, 1]).real
    points = np.stack([coherence.real, coherence.imag, balance], 1)
    names = [] if labels is None else _texts("labels", labels, len(points))
    if ax is None:
        ax = plt.figure(figsize=(4, 4), layout="constrained").add_subplot(projection="3d")
    elif ax.name != "3d":
        raise ValueError("ax must be three-dimensional; make it with add_subplot(projection='3d')")
    angle = np.linspace(0, 2 * np.pi, 97)
    for plane, name in enumerate(("x", "y", "|0⟩")):
        ax.plot(*np.roll([0 * angle, np.cos(angle), np.sin(angle)], plane, 0), color="0.75", linewidth=0.7)
        direction = np.eye(3)[plane]
        ax.plot(*np.outer(direction, [-1, 1]), color="0.75", linewidth=0.7)
        ax.text(*1.22 * direction, name, color="0.4", ha="center", va="center", **_PLAIN)
    ax.text(0, 0, -1.22, "|1⟩", color="0.4", ha="center", va="center", **_PLAIN)
    around, down = np.meshgrid(angle[::2], angle[:49:2])
    surface = np.sin(down) * np.cos(around), np.sin(down) * np.sin(around), np.cos(down)
    ax.plot_surface(*surface, color="0.6", alpha=0.06, linewidth=0, shade=False)
    colours = [f"C{position}" for position in range(len(names))]
    ax.scatter(*points.T, color=colours or "C0", depthshade=False)
    for position, point in enumerate(points if names or len(points) <= 20 else []):  # more would hide each other
        colour = colours[position] if names else "C0"
        ax.plot(*np.outer(point, [0, 1]), color=colour, linewidth=1.5)
        if names:
            ax.text(*point + np.array([0, 0.05, 0.07]), names[position], color=colour, **_PLAIN)
    ax.set(xlim=(-1, 1), ylim=(-1, 1), zlim=(-1, 1))
    ax.set_box_aspect((1, 1, 1), zoom=1.35)
    ax.view_init(18, 30)
    ax.set_axis_off()
    return _figure_of(ax)


def _token_axes(tokens: Sequence[str], count: int, ax: Axes | None) -> Axes:
    names = _texts("tokens", tokens, count)
    if not 0 < count <= MAX_TOKENS:
        raise ValueError(f"tokens must be from 1 to {MAX_TOKENS}, got {count}; draw a slice of them")
    ax = ax or plt.subplots(figsize=(max(5, 1.5 + 0.3 * count), 3), layout="constrained")[1]
    ax.set_xticks(range(count), names, rotation=45, ha="right", rotation_mode="anchor", **_PLAIN)
    return ax


def _token_bars(tokens: Sequence[str], name: str, series: Series, ax: Axes | None) -> Axes:
    named = series if isinstance(series, Mapping) else {"": series}
    rows = [_array(checks.numbers(name, values, "[L]", 1, real=True)) for values in named.values()]
    if not rows or any(row.shape != rows[0].shape[:1] for row in rows):
        shapes = [list(row.shape) for row in rows]
        raise ValueError(f"{name} must have the shape [L], one number a token, got {shapes}; pick one row of the batch")
    ax = _token_axes(tokens, len(rows[0]), ax)
    width = 0.8 / len(rows)
    bars = [ax.bar(np.arange(len(row)) - 0.4 + (place + 0.5) * width, row, width) for place, row in enumerate(rows)]
    if isinstance(series, Mapping):
        # Texts are set afterwards, because a legend would parse them and drop those that start with an underscore.
        legend = ax.legend(bars, ["series"] * len(bars), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        for text, title in zip(legend.get_texts(), series, strict=True):
            text.set(text=str(title), **_PLAIN)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def token_weights(tokens: Sequence[str], weights: Series, *, ax: Axes | None = None) -> Figure:
    """Draw one bar for each token's weight: real `[L]`, or a dict of those by name.

    Example:
        >>> figure = token_weights(["not", "bad"], torch.tensor([0.7, 0.3]))
    """
    ax = _token_bars(tokens, "weights", weights, ax)
    ax.set_ylabel("weight")
    return _figure_of(ax)


def token_entropies(tokens: Sequence[str], entropies: Series, *, ax: Axes | None = None) -> Figure:
    """Draw one bar for each token's entropy: real `[L]`, or a dict of those by name, such as one for each pair.

    Example:
        >>> figure = token_entropies(["not", "bad"], {"text and audio": torch.tensor([0.1, 0.6])})
    """
    ax = _token_bars(tokens, "entropies", entropies, ax)
    ax.set_ylabel("entropy (nats)")
    return _figure_of(ax)


def token_phases(tokens: Sequence[str], phases: Tensor, *, ax: Axes | None = None) -> Figure:
    """Draw each token's phases as a column of colours on a cyclic scale. An entry of zero has none, and is blank.

    Args:
        tokens: L strings.
        phases: `[L]` or `[L, D]`; radians if real, or complex kets.
        ax: the axes to draw on.

    Example:
        >>> figure = token_phases(["not", "bad"], torch.tensor([[1, 1j], [-1, 0]]))
    """
    values = _array(checks.numbers("phases", phases, "[L] or [L, D]", 1))
    if values.ndim > 2 or values.shape[1:] == (0,):
        raise ValueError(f"phases must have the shape [L] or [L, D], got {list(values.shape)}; pick one batch row")
    ax = _token_axes(tokens, len(values), ax)
    numbers = (values if phases.is_complex() else np.exp(1j * values)).reshape(len(values), -1).T
    angles = np.where(numbers == 0, np.nan, np.angle(numbers))
    image = ax.imshow(angles, cmap="twilight_shifted", vmin=-math.pi, vmax=math.pi, aspect="auto", interpolation="none")
    ax.set_ylabel("basis state")
    ax.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    bar = _figure_of(ax).colorbar(image, ax=ax, label="phase")
    bar.set_ticks([-math.pi, 0, math.pi], labels=["−π", "0", "π"], **_PLAIN)
    return _figure_of(ax)
