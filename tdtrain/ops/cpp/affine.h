// y = f(x) · weightᵀ + bias, a tile of rows at a time. f(x) only ever exists in the cache.
#pragma once
#include "prelude.h"

constexpr Index TILE = 48;

struct Parameters {
    float *weight, *bias, *gain, *shift;  // those that are missing, or whose gradient is not wanted, are null
};

// What all threads share. `parts` of them add up gradients, so a forward pass has 0.
struct Layer : Parameters {
    const Index n_in, n_out;
    const float eps;
    const bool gelu;
    const Index parts;
    Scratch by_input{0, 0};
    Scratch of_weight{parts * n_out, n_in}, of_bias{parts, n_out}, of_gain{parts, n_in}, of_shift{parts, n_in};

    // Only `Pass::forward` needs this.
    Layer &transposed() {
        by_input.reset(n_in, n_out);
        transpose(by_input, {weight, n_in}, n_out, n_in);
        return *this;
    }

    void write(const Parameters &gradients) const {
        add_up(gradients.weight, of_weight, parts, n_out, n_in);
        add_up(gradients.bias, of_bias, parts, 1, n_out);
        add_up(gradients.gain, of_gain, parts, 1, n_in);
        add_up(gradients.shift, of_shift, parts, 1, n_in);
    }
};

// One thread's way through a layer. `take` comes first, for each tile.
struct Pass {
    const Layer &layer;
    const Index part, most_rows = TILE;
    Prelude prelude{most_rows, layer.n_in, layer.gain, layer.shift, layer.eps, layer.gelu};
    Matrix input = {};
    Index rows = 0;

    Pass &take(Matrix x, Index count) {
        rows = count;
        input = layer.parts ? prelude.apply<true>(x, rows) : prelude.apply<false>(x, rows);
        return *this;
    }

    void forward(Matrix y) const { multiply(y, input, layer.by_input, rows, layer.n_in, layer.n_out, {layer.bias, 0}); }

    void to_parameters(Matrix d_y) const {
        const Matrix total = layer.of_weight.from(part * layer.n_out);
        multiply(total, turned(d_y), input, layer.n_out, rows, layer.n_in, total);
        if (layer.bias) add_column_sums(layer.of_bias[part], d_y, rows, layer.n_out);
    }

    // It overwrites f(x), so it comes last.
    void to_input(Matrix d_x, Matrix d_y) {
        const Matrix d_input = layer.gain || layer.gelu ? Matrix(prelude.values) : d_x;
        multiply(d_input, d_y, {layer.weight, layer.n_in}, rows, layer.n_out, layer.n_in);
        if (layer.gain) prelude.back_through_norm(d_x, layer.of_gain[part], layer.of_shift[part], rows);
        else if (layer.gelu) prelude.back_through_gelu(d_x, rows);
    }

    void backward(Matrix d_x, Matrix d_y) { to_parameters(d_y), to_input(d_x, d_y); }
};

// Calls work(first row, rows) for each tile from `begin` to `end`, of a matrix with n rows.
template <class Work>
void for_tiles(Index begin, Index end, Index n, Work work) {
    for (Index first = begin * TILE; first < end * TILE; first += TILE) work(first, least(TILE, n - first));
}
