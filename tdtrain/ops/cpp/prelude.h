// The layer norm or GELU, f, that comes before a linear map.
#pragma once
#include "matrix.h"

// Makes f(x) of a tile, and takes a gradient back through it.
struct Prelude {
    const Index most_rows, width;
    float *const gain, *const shift;  // null without a norm
    const float eps;
    const bool gelu;
    Scratch values{gain || gelu ? most_rows : 0, width};
    Scratch kept{gain || gelu ? most_rows : 0, width};  // x standardised, or the GELU's slope
    Scratch by_row{3, most_rows};
    float *const means = by_row[0], *const scales = by_row[1], *const slopes = by_row[2];

    template <bool FOR_BACKWARD>
    Matrix apply(Matrix x, Index rows) {
        if (gain) normalise<FOR_BACKWARD>(x, rows);
        else if (gelu) activate<FOR_BACKWARD>(x, rows);
        else return x;
        return values;
    }

    template <bool FOR_BACKWARD>
    void activate(Matrix x, Index rows) {
        for (Index row = 0; row < rows; row++)
            for (Index c = 0; c < width; c += LANES) {
                Vec v = load(x[row] + c, width - c);
                Normal normal(v);
                at(values[row] + c) = v * normal.below;
                if (FOR_BACKWARD) at(kept[row] + c) = normal.below + v * normal.density;
            }
    }

    // Each loop over rows is short, so that the CPU overlaps many rows' sums.
    template <bool FOR_BACKWARD>
    void normalise(Matrix x, Index rows) {
        const float share = 1.0f / width;
        for (Index row = 0; row < rows; row++) {
            Vec total{};
            for (Index c = 0; c < width; c += LANES) total += load(x[row] + c, width - c);
            means[row] = sum(total) * share;
        }
        for (Index row = 0; row < rows; row++) {
            Vec squares{};
            for (Index c = 0; c < width; c += LANES) {
                store(kept[row] + c, width - c, load(x[row] + c, width - c) - means[row]);
                squares += at(kept[row] + c) * at(kept[row] + c);
            }
            scales[row] = sum(squares);
        }
        for (Index row = 0; row < rows; row += LANES) at(scales + row) = 1 / root(at(scales + row) * share + eps);
        for (Index c = 0; c < width; c += LANES) {
            const Vec by = load(gain + c, width - c), plus = load(shift + c, width - c);
            for (Index row = 0; row < rows; row++) {
                Vec standard = at(kept[row] + c) * scales[row];
                at(values[row] + c) = standard * by + plus;
                if (FOR_BACKWARD) at(kept[row] + c) = standard;
            }
        }
    }

    // `values` now holds the gradient of f(x).
    void back_through_gelu(Matrix d_x, Index rows) {
        for (Index row = 0; row < rows; row++)
            for (Index c = 0; c < width; c += LANES)
                store(d_x[row] + c, width - c, at(values[row] + c) * at(kept[row] + c));
    }

    void back_through_norm(Matrix d_x, float *d_gain, float *d_shift, Index rows) {
        for (Index c = 0; c < width; c += LANES) {
            Vec by = load(gain + c, width - c), of_gain{}, of_shift{};
            for (Index row = 0; row < rows; row++) {
                Vec d = at(values[row] + c);
                of_gain += d * at(kept[row] + c), of_shift += d;
                at(values[row] + c) = d * by;
            }
            at(d_gain + c) += of_gain, at(d_shift + c) += of_shift;
        }
        const float share = 1.0f / width;
        for (Index row = 0; row < rows; row++) {
            Vec total{}, along{};
            for (Index c = 0; c < width; c += LANES)
                total += at(values[row] + c), along += at(values[row] + c) * at(kept[row] + c);
            means[row] = sum(total) * share, slopes[row] = sum(along) * share;
        }
        for (Index row = 0; row < rows; row++)
            for (Index c = 0; c < width; c += LANES) {
                Vec d = at(values[row] + c) - means[row] - at(kept[row] + c) * slopes[row];
                store(d_x[row] + c, width - c, d * scales[row]);
            }
    }
};
