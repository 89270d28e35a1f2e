// The packed cells of a batch, sorted into the lines that attention runs along.
#pragma once
#include "matrix.h"

// Slots list the cells line after line. A group is one line, or several short ones that fit in a vector.
struct Lines {
    int32_t *cell;         // of each slot
    int32_t *first, *end;  // the slots that each slot sees
    int32_t *bounds;       // of the groups
    int32_t &n_groups;

    // `table` has 4 rows of n + SPARE numbers, so that a whole vector can be read from any slot.
    static constexpr Index SPARE = 16;
    Lines(int32_t *table, Index n)
        : cell(table), first(cell + n + SPARE), end(first + n + SPARE), bounds(end + n + SPARE), n_groups(cell[n]) {}
};
