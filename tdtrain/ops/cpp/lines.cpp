#include "lines.h"

#include <vector>

// The batch is a grid of before × length × after places, and lines run along its middle axis. Each frame holds
// the cells at `places`, or all if that is null. A cell sees those up to the end of its own run of `step` places.
extern "C" void find_lines(Index, Index frames, Index per_frame, Index frame_size, int64_t *places, Index length,
                           Index after, Index step, Index lines_per_sample, int32_t *table) {
    const Index n = frames * per_frame, n_lines = frames * frame_size / length;
    Lines lines(table, n);
    std::vector<int32_t> line_of(n), step_of(n), ends(n_lines + 1);
    for (Index frame = 0, cell = 0; frame < frames; frame++)
        for (Index i = 0; i < per_frame; i++, cell++) {
            const uint32_t place = frame * frame_size + (places ? places[i] : i), row = place / uint32_t(after);
            line_of[cell] = row / uint32_t(length) * after + place % uint32_t(after);
            step_of[cell] = row % uint32_t(length) / uint32_t(step);
            ends[line_of[cell] + 1]++;
        }
    for (Index line = 0; line < n_lines; line++) ends[line + 1] += ends[line];
    for (Index cell = 0; cell < n; cell++) lines.cell[ends[line_of[cell]]++] = cell;

    Index groups = 0, group_sample = -1;
    for (Index line = 0, first = 0; line < n_lines; first = ends[line++]) {
        if (ends[line] == first) continue;
        // Samples share no group, so that a NaN in one cannot reach another.
        if (line / lines_per_sample != group_sample || ends[line] - lines.bounds[groups - 1] > LANES)
            lines.bounds[groups++] = first, group_sample = line / lines_per_sample;
        for (Index slot = ends[line] - 1, end = ends[line]; slot >= first; slot--) {
            if (step_of[lines.cell[slot]] != step_of[lines.cell[end - 1]]) end = slot + 1;
            lines.first[slot] = first, lines.end[slot] = end;
        }
    }
    lines.bounds[groups] = n, lines.n_groups = groups;
}
