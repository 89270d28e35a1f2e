"""How lines of uneven length are laid out in rows: in blocks of like lengths, or several to a row."""

import math
from collections import defaultdict
from typing import NamedTuple

from tdtrain.ops.buckets import MOST_SLOTS, Histogram, buckets_of

MIN_SAVING = 384  # padding tokens that a further mixer call must save to pay for itself
MIN_SAVING_SHARE = 0.1
SHARED_ROW = 16  # below this length, attention spends more on starting a row than on its work
LONGEST_SHARED_LINE = 32
SMALLEST_SHARED_FRAME = 128  # cells
SMALLEST_BUCKET = 8
BREAK_EVEN = 96  # about the length at which a row's scores cost as much as its projections


class Block(NamedTuple):
    """Rows of one length, which take one mixer call."""

    rows: int
    length: int
    has_padding: bool


class Stretch(NamedTuple):
    """Lines that start at the same place in neighbouring rows."""

    lines: int
    first_slot: int
    stride: int


class Arrangement(NamedTuple):
    blocks: list[Block]
    runs: list[Stretch]
    """They take the lines in the order of the histograms."""
    shared: bool = False

    @property
    def n_slots(self) -> int:
        return sum(block.rows * block.length for block in self.blocks)


def in_blocks(histogram: Histogram, padded: bool) -> Arrangement:
    """A row for each line. A block starts wherever that saves enough padding."""
    cells = sum(length * n for length, n in histogram)
    worthwhile = max(MIN_SAVING, MIN_SAVING_SHARE * cells) if padded else 0
    blocks: list[Block] = []
    remaining = sum(lines for _, lines in histogram)
    for length, lines in histogram:
        if blocks and (blocks[-1].length - length) * remaining <= worthwhile:
            blocks[-1] = Block(blocks[-1].rows + lines, blocks[-1].length, has_padding=True)
        else:
            blocks.append(Block(lines, length, has_padding=False))
        remaining -= lines
    arrangement = row_for_each_line(blocks)
    is_wasteful = arrangement.n_slots > MOST_SLOTS * cells and (MOST_SLOTS - 1) * cells > MIN_SAVING
    return _by_length(histogram) if is_wasteful else arrangement


def in_buckets(histogram: Histogram, most_rows: int, longest: int) -> Arrangement:
    """A row for each line. If that pads little, in one block whose shape seldom changes between batches."""
    rows, length = bucket(sum(lines for _, lines in histogram), most_rows), bucket(histogram[0][0], longest)
    if rows * length > MOST_SLOTS * sum(length * lines for length, lines in histogram):
        return _by_length(histogram)
    return row_for_each_line([Block(rows, length, has_padding=True)])


def _by_length(histogram: Histogram) -> Arrangement:
    return row_for_each_line(
        [Block(sum(lines for _, lines in part), part[0][0], len(part) > 1) for part in buckets_of(histogram)]
    )


def bucket(size: int, most: int) -> int:
    """`size` rounded up to one of 8, 16, …, 128, 144, 160, …, 256, 288…, but to no more than `most`."""
    step = max(2 ** size.bit_length() // 16, SMALLEST_BUCKET)
    return min(size + -size % step, most)


def row_for_each_line(blocks: list[Block]) -> Arrangement:
    runs, slot = [], 0
    for rows, length, _ in blocks:
        runs.append(Stretch(rows, slot, length))
        slot += rows * length
    return Arrangement(blocks, runs)


def in_shared_rows(whole: Histogram, frames: list[Histogram]) -> Arrangement:
    """One block with next to no padding. Frames never share a row, so that a NaN in one stays there."""
    longest = whole[0][0]
    mean = sum(length * n for length, n in whole) // sum(n for _, n in whole)
    lengths = sorted({max(longest, SHARED_ROW), max(longest, SHARED_ROW, 2 * mean + 2)})
    options = (_best_fit(frames, length) for length in lengths)
    return min(options, key=lambda option: option.n_slots * (BREAK_EVEN + option.blocks[0].length))


def sharing_pays(whole: Histogram, n_frames: int) -> bool:
    cells = sum(length * n for length, n in whole)
    return len(whole) > 1 and whole[0][0] <= LONGEST_SHARED_LINE and cells >= n_frames * SMALLEST_SHARED_FRAME


def _best_fit(frames: list[Histogram], row_length: int) -> Arrangement:
    """Each line goes to the fullest row that has room. Rows that are alike are filled together."""
    runs, n_rows = [], 0
    for histogram in frames:
        with_room: dict[int, list[range]] = defaultdict(list)
        for length, left in histogram:
            while left:
                room = next((room for room in range(length, row_length) if with_room[room]), row_length)
                if room == row_length:
                    with_room[room].append(range(n_rows, n_rows + math.ceil(left / (row_length // length))))
                    n_rows = with_room[room][-1].stop
                rows = with_room[room].pop()
                taken, others = rows[:left], rows[left:]
                runs.append(Stretch(len(taken), (taken.start + 1) * row_length - room, row_length))
                with_room[room - length].append(taken)
                with_room[room] += [others] if others else []
                left -= len(taken)
    return Arrangement([Block(n_rows, row_length, has_padding=True)], runs, shared=True)
