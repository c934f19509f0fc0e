"""Cutting the result of a product into tasks."""

from typing import NamedTuple


class Tiling(NamedTuple):
    """Each pair is for the rows and for the columns."""

    tile: tuple[int, int]
    largest_task: tuple[int, int]
    packing_costs: tuple[int, int]
    """How many multiplications take as long as packing one element."""
    slack: float = 0
    """The share of a task's time by which threads finish apart. It favours more and smaller tasks."""

    def cut(self, rows: int, columns: int, threads: int) -> tuple[int, int]:
        """The shape of a task, in whole tiles, at which the slowest thread finishes first."""

        def sizes(total: int, axis: int) -> list[int]:
            fewest, tile = -(-total // self.largest_task[axis]), self.tile[axis]
            most = fewest + threads * (8 if self.slack else 1)
            return sorted({-(-total // (parts * tile)) * tile for parts in range(fewest, most)})

        def time(shape: tuple[int, int]) -> float:
            (height, width), (row_cost, column_cost) = shape, self.packing_costs
            tasks = -(-rows // height) * -(-columns // width)
            return (-(-tasks // threads) + self.slack) * (height * width + row_cost * height + column_cost * width)

        return min(((height, width) for height in sizes(rows, 0) for width in sizes(columns, 1)), key=time)
