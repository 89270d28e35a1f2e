// value · silu(gate), after `levels` depthwise convolutions have each been added to the value.
// A job is one vector of channels along one row, which stays in the cache through all the levels.
#include "matrix.h"

namespace {

struct Problem {
    Index n_rows, length, width, levels, n_taps, stride, causal;
    const float *both, *taps;  // (rows, length, 2 · width), and (levels, n_taps, width)
    const bool *mask;          // null, or (rows, length)

    Index jobs() const { return n_rows * pieces(width, LANES); }
    Index parts(Index threads) const { return parts_for(threads, jobs(), 16 * n_rows * length * width * levels); }

    // Where a tap reads, from the place that it adds to.
    Index offset(Index level, Index tap) const {
        const Index dilation = stride << level, reach = (n_taps - 1) * dilation;
        return tap * dilation - (causal ? reach : reach - reach / 2);
    }
};

struct Strip {
    const Problem &p;
    Scratch values{(p.levels + 1) * p.length, LANES};  // each level's input, and then the last one's output
    Index first = 0, channel = 0, left = 0;

    Vec *level(Index number) const { return &at(values[number * p.length]); }
    Vec tap(Index level, Index j) const { return load(p.taps + (level * p.n_taps + j) * p.width + channel, left); }
    Index value_at(Index t) const { return (first + t) * 2 * p.width + channel; }

    void hide_absent(Vec *row) const {
        for (Index t = 0; p.mask && t < p.length; t++)
            if (!p.mask[first + t]) row[t] = Vec{};
    }

    // to[t] += weight · from[t + offset], wherever both lie in the row.
    void add_shifted(Vec *to, const Vec *from, Vec weight, Index offset) const {
        for (Index t = most_of(0, -offset), end = least(p.length, p.length - offset); t < end; t++)
            to[t] += weight * from[t + offset];
    }

    void convolve(Index job) {
        first = job / pieces(p.width, LANES) * p.length;
        channel = job % pieces(p.width, LANES) * LANES, left = p.width - channel;
        for (Index t = 0; t < p.length; t++) level(0)[t] = load(p.both + value_at(t), left);
        for (Index i = 0; i < p.levels; i++) {
            hide_absent(level(i));
            std::memcpy(level(i + 1), level(i), p.length * sizeof(Vec));
            for (Index j = 0; j < p.n_taps; j++) add_shifted(level(i + 1), level(i), tap(i, j), p.offset(i, j));
        }
    }
};

}  // namespace

extern "C" void gated_conv(Index threads, Index n_rows, Index length, Index width, Index levels, Index n_taps,
                           Index stride, Index causal, float *both, float *taps, bool *mask, float *y) {
    const Problem p{n_rows, length, width, levels, n_taps, stride, causal, both, taps, mask};
    in_parts(p.parts(threads), p.jobs(), [&](Index, Index begin, Index end) {
        Strip s{p};
        for (Index job = begin; job < end; job++) {
            s.convolve(job);
            for (Index t = 0; t < length; t++) {
                const Vec gate = load(both + s.value_at(t) + width, s.left);
                store(y + (s.first + t) * width + s.channel, s.left, s.level(levels)[t] * gate * sigmoid(gate));
            }
        }
    });
}

extern "C" void gated_conv_backward(Index threads, Index n_rows, Index length, Index width, Index levels,
                                    Index n_taps, Index stride, Index causal, float *both, float *taps, bool *mask,
                                    float *d_y, float *d_both, float *d_taps) {
    const Problem p{n_rows, length, width, levels, n_taps, stride, causal, both, taps, mask};
    Scratch of_taps(p.parts(threads) * levels * n_taps, width);
    in_parts(p.parts(threads), p.jobs(), [&](Index part, Index begin, Index end) {
        Strip s{p};
        for (Index job = begin; job < end; job++) {
            s.convolve(job);  // each level's gradient then takes the place of its values
            for (Index t = 0; t < length; t++) {
                const Vec gate = load(both + s.value_at(t) + width, s.left), open = sigmoid(gate);
                const Vec d = open * load(d_y + (s.first + t) * width + s.channel, s.left);
                store(d_both + s.value_at(t) + width, s.left, d * s.level(levels)[t] * (1 + gate * (1 - open)));
                s.level(levels)[t] = d * gate;
            }
            for (Index i = levels - 1; i >= 0; i--) {
                Vec *const own = s.level(i), *const d = s.level(i + 1);
                for (Index j = 0; j < n_taps; j++) {
                    const Index offset = p.offset(i, j);
                    Vec total{};
                    for (Index t = most_of(0, -offset); t < least(length, length - offset); t++)
                        total += d[t] * own[t + offset];
                    at(of_taps[(part * levels + i) * n_taps + j] + s.channel) += total;
                }
                std::memcpy(own, d, length * sizeof(Vec));
                for (Index j = 0; j < n_taps; j++) s.add_shifted(own, d, s.tap(i, j), -p.offset(i, j));
                s.hide_absent(own);
            }
            for (Index t = 0; t < length; t++) store(d_both + s.value_at(t), s.left, s.level(0)[t]);
        }
    });
    add_up(d_taps, of_taps, p.parts(threads), levels * n_taps, width);
}
