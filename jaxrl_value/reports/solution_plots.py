"""Pictures of a finite model: its values, and where an agent stands."""

from typing import Any

import numpy as np
from matplotlib import colormaps, font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

from jaxrl_value.mdp.layout import WALL, Grid
from jaxrl_value.mdp.model import MDP
from jaxrl_value.reports.solution_text import flat_grid, printable
from jaxrl_value.solvers.questions import Solution

MOST_LABELS = 16  # cells along a side of a grid that has room for numbers
MOST_ARROWS = 40  # along a side; a larger grid shows a sample
MOST_BARS = 40
FRAME = 384  # pixels along the longer side
FLOOR, LINE, INK, AGENT = (240, 244, 248), (200, 206, 214), (40, 44, 52), (230, 90, 40)
COLOURS = {WALL: (70, 74, 82), "H": (70, 110, 170), "C": (70, 110, 170), "G": (120, 200, 130), "S": (250, 225, 150)}


def draw_values(mdp: MDP, solution: Solution) -> Figure:
    """A heat map of the values with the policy's arrows, or a chart of them if the model has no grid."""
    figure = Figure(layout="constrained", dpi=120)
    axes = figure.subplots()
    if grid := flat_grid(mdp):
        height, width = np.array(grid.shape) * min(1.3, 9 / max(grid.shape))
        figure.set_size_inches(max(width, 2) + 1.3, max(height, 1.5) + 0.5)
        _heat_map(axes, grid, np.asarray(solution.v), np.asarray(solution.policy))
    elif mdp.num_states <= MOST_BARS:
        figure.set_size_inches(7, 1.5 + 0.3 * mdp.num_states)
        _bars(axes, mdp, solution)
    else:
        axes.plot(solution.v, linewidth=0.8)
        axes.set(xlabel="state", ylabel="value")
    axes.set_title(_label(mdp.name), parse_math=False)
    return figure


def _label(name: str) -> str:
    return printable(name if len(name) <= 32 else name[:31] + "…")


def _heat_map(axes: Axes, grid: Grid, v: np.ndarray, policy: np.ndarray) -> None:
    inert = grid.where(grid.inert)
    colours = colormaps["viridis"].with_extremes(bad="0.85")
    image = axes.imshow(np.ma.array(v, mask=inert).reshape(grid.shape), cmap=colours)
    axes.figure.colorbar(image, cax=axes.inset_axes((1.03, 0, 0.04, 1)), label="value")
    axes.set(xticks=[], yticks=[])
    ink = np.where(inert | (np.asarray(image.norm(v)) > 0.55), "black", "white")
    row, column = np.divmod(np.arange(len(v)), grid.shape[1])
    labelled = max(grid.shape) <= MOST_LABELS
    if labelled:
        for state, cell in enumerate("".join(grid.rows)):
            text, drop = (cell, 0) if inert[state] else (f"{v[state]:z.4g}", 0.33)
            style: dict[str, Any] = {"color": ink[state], "ha": "center", "va": "center", "size": 8}
            axes.text(int(column[state]), int(row[state]) + drop, text, **style)

    stride = -(-max(grid.shape) // MOST_ARROWS)
    chance = policy if policy.ndim == 2 else policy[:, None] == np.arange(len(grid.moves))
    origin, action = np.nonzero(chance * (~inert & (row % stride == 0) & (column % stride == 0))[:, None])
    down, right = np.array(grid.moves)[action].T * np.sqrt(chance[origin, action].astype(float)) * 0.5 * stride
    pivot = "tail" if policy.ndim == 2 else "middle"
    style = {"angles": "xy", "scale_units": "xy", "scale": 1, "units": "xy", "width": 0.04 * stride, "pivot": pivot}
    axes.quiver(column[origin], row[origin] - 0.08 * labelled, right, down, color=ink[origin], **style)


def _bars(axes: Axes, mdp: MDP, solution: Solution) -> None:
    names = [_label(mdp.state_name(state)) for state in range(mdp.num_states)]
    if solution.policy.ndim == 1:
        for state in np.flatnonzero(~mdp.finished()):
            names[state] += f" → {_label(mdp.action_name(solution.policy[state]))}"
    axes.barh(range(len(names)), solution.v)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(xlabel="value", ylim=(len(names) - 0.5, -0.5))


def draw_state(mdp: MDP, state: int) -> np.ndarray:
    """An RGB frame, uint8 [height, width, 3], of an agent in `state`. Without a grid, the states stand in rows."""
    side = int(np.ceil(np.sqrt(mdp.num_states)))
    cells = ("." * mdp.num_states).ljust(-(-mdp.num_states // side) * side, WALL)
    grid = mdp.grid or Grid(tuple(cells[first : first + side] for first in range(0, len(cells), side)), ())
    size = min(FRAME / max(grid.shape), 96)
    height, width = (max(round(count * size), 1) for count in grid.shape)
    frame = Image.new("RGB", (max(width, 192), height + 28), "white")
    frame.paste(_floor(grid).resize((width, height), Image.Resampling.NEAREST))
    pen = ImageDraw.Draw(frame)
    font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 14)
    if size >= 16:
        _mark_cells(pen, grid, size, font)
    row, column = divmod(int(state) // grid.depth, grid.shape[1])
    pen.circle(((column + 0.5) * size, (row + 0.5) * size), max(0.3 * size, 3), fill=AGENT)
    name = _label(mdp.state_name(int(state)))
    pen.text((6, height + 6), name if mdp.state_names else f"state {name}", fill=INK, font=font)
    return np.array(frame)


def _floor(grid: Grid) -> Image.Image:
    """A pixel for each cell. Only the cells that mean something to an episode are coloured."""
    pixels = np.full((*grid.shape, 3), FLOOR, np.uint8)
    for character, colour in COLOURS.items():
        if character in grid.inert + WALL + "S":
            pixels[grid.where(character).reshape(grid.shape)] = colour
    return Image.fromarray(pixels)


def _mark_cells(pen: ImageDraw.ImageDraw, grid: Grid, size: float, font: ImageFont.FreeTypeFont) -> None:
    for row, column in np.ndindex(grid.shape):
        left, top = column * size, row * size
        pen.rectangle((left, top, left + size, top + size), outline=LINE)
        if grid.rows[row][column] not in ".F" + WALL:
            pen.text((left + 3, top + 1), grid.rows[row][column], fill=INK, font=font)
    for row, column in grid.fences:
        pen.line(((column + 1) * size, row * size, (column + 1) * size, (row + 1) * size), fill=INK, width=4)
