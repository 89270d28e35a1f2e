#include <algorithm>
#include <cmath>

#include "matrix.h"

namespace {

// The cells round a place, and the weight of each. One outside the sample has none, and stands on its edge.
template <int RANK>
struct Corners {
    static constexpr int COUNT = 1 << RANK;
    Index cells[COUNT] = {0};
    float weights[COUNT] = {1};

    Corners(const float *place, const Index *shape) {
#pragma GCC unroll 3
        for (int axis = 0; axis < RANK; axis++) {
            const Index size = shape[axis];
            const float at = place[axis] > -1 ? std::min(place[axis], float(size)) : -1, floor = std::floor(at);
            const Index low = floor, high = low + 1;
            const float below = low >= 0 && low < size ? 1 - (at - floor) : 0, above = high < size ? at - floor : 0;
#pragma GCC unroll 4
            for (int i = 0; i < 1 << axis; i++) {
                const int twin = i + (1 << axis);
                cells[twin] = cells[i] * size + least(high, size - 1), weights[twin] = weights[i] * above;
                cells[i] = cells[i] * size + most_of(0, least(low, size - 1)), weights[i] *= below;
            }
        }
    }

    template <class Value>
    float weighed(Value value) const {
        float total = 0;
#pragma GCC unroll 8
        for (int i = 0; i < COUNT; i++) total += weights[i] * value(cells[i]);
        return total;
    }

    // The heaviest class, and the lowest of equals.
    Index vote(const Index *classes) const {
        if (weighed([](Index) { return 1; }) < 0.5f) return -1;
        Index best = classes[cells[0]];
        if (weighed([&](Index cell) { return classes[cell] != best; }) == 0) return best;
        float most = 0;
        for (Index cell : cells) {
            const Index own = classes[cell];
            const float share = weighed([&](Index other) { return classes[other] == own; });
            if (share > most || (share == most && own < best)) best = own, most = share;
        }
        return best;
    }
};

template <int RANK>
void read(Index count, Index channels, const Index *shape, const float *x, const Index *y, const float *places,
          float *new_x, Index *new_y) {
    for (Index i = 0; i < count; i++) {
        const Corners<RANK> corners(places + i * RANK, shape);
        for (Index c = 0; c < channels; c++)
            new_x[i * channels + c] = corners.weighed([&](Index cell) { return x[cell * channels + c]; });
        new_y[i] = corners.vote(y);
    }
}

}  // namespace

// On one thread, since it may run in a forked loader.
extern "C" void resample(Index, Index rank, Index count, Index channels, const Index *shape, const float *x,
                         const Index *y, const float *places, float *new_x, Index *new_y) {
    (rank == 2 ? read<2> : read<3>)(count, channels, shape, x, y, places, new_x, new_y);
}
