"""Where the states of a grid-shaped model lie."""

import dataclasses

import numpy as np

Move = tuple[int, int]

UP, RIGHT, DOWN, LEFT = (-1, 0), (0, 1), (1, 0), (0, -1)
MOVE_NAMES = {UP: "up", RIGHT: "right", DOWN: "down", LEFT: "left"}
ARROWS = {UP: "↑", RIGHT: "→", DOWN: "↓", LEFT: "←"}
WALL = "#"


@dataclasses.dataclass(frozen=True)
class Grid:
    """A map whose cells hold the states, row by row."""

    rows: tuple[str, ...]  # one character a cell
    moves: tuple[Move, ...]  # the (row, column) step of each action; (0, 0) for one that does not move
    inert: str = ""  # the characters of cells in which no action is ever chosen: walls, holes, goals
    depth: int = 1  # states per cell
    fences: tuple[tuple[int, int], ...] = ()  # the cells with a barrier on their right

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.rows[0])

    def where(self, characters: str) -> np.ndarray:
        """For each cell, row by row, whether it shows one of `characters`."""
        return np.isin(np.array(self.rows).view(np.uint32), [ord(character) for character in characters])

    def neighbours(self) -> np.ndarray:
        """The cell that each move leads to, [cells, moves]. An edge or a wall leaves the agent where it is."""
        height, width = self.shape
        cell = np.arange(height * width, dtype=np.int32)[:, None]
        down, right = np.array(self.moves, np.int32).T
        target = np.clip(cell // width + down, 0, height - 1) * width + np.clip(cell % width + right, 0, width - 1)
        return np.where(self.where(WALL)[target], cell, target)
