// The steps of an LSTM or a GRU, on rows whose inputs are projected already. Gates are in PyTorch's order.
#include "matrix.h"

namespace {

constexpr Index TILE = 12;  // rows that are stepped together

// One vector of one token's channels, in a tensor that has several parts of `hidden` channels for each token.
struct Channels {
    float *data;
    Index hidden, left;

    Vec operator[](Index part) const { return load(data + part * hidden, left); }
    void set(Index part, Vec v) const { store(data + part * hidden, left, v); }
};

// `state` is what the step before left: the LSTM's cell, or the GRU's output. `recalled` is the gates' share
// from the output before. Backward, `carried` is the gradient of the state.
struct LSTM {
    static constexpr Index GATES = 4, KEPT = 6;

    static Vec forward(Channels input, Channels recalled, Vec &state, Channels kept) {
        const Vec in = sigmoid(input[0] + recalled[0]), forget = sigmoid(input[1] + recalled[1]);
        const Vec fresh = tanh(input[2] + recalled[2]), out = sigmoid(input[3] + recalled[3]);
        kept.set(0, in), kept.set(1, forget), kept.set(2, fresh), kept.set(3, out), kept.set(4, state);
        state = forget * state + in * fresh;
        const Vec squashed = tanh(state);
        kept.set(5, squashed);
        return out * squashed;
    }

    static void backward(Vec d_output, Vec &carried, Channels kept, Channels d_input, Channels d_recalled) {
        const Vec in = kept[0], forget = kept[1], fresh = kept[2], out = kept[3], squashed = kept[5];
        const Vec d_cell = carried + d_output * out * (1 - squashed * squashed);
        const Vec d[] = {d_cell * fresh * in * (1 - in), d_cell * kept[4] * forget * (1 - forget),
                         d_cell * in * (1 - fresh * fresh), d_output * squashed * out * (1 - out)};
        UNROLLED for (Index gate = 0; gate < GATES; gate++) d_input.set(gate, d[gate]), d_recalled.set(gate, d[gate]);
        carried = d_cell * forget;
    }
};

struct GRU {
    static constexpr Index GATES = 3, KEPT = 5;

    static Vec forward(Channels input, Channels recalled, Vec &state, Channels kept) {
        const Vec reset = sigmoid(input[0] + recalled[0]), update = sigmoid(input[1] + recalled[1]);
        const Vec fresh = tanh(input[2] + reset * recalled[2]), gap = state - fresh;
        kept.set(0, reset), kept.set(1, update), kept.set(2, fresh), kept.set(3, recalled[2]), kept.set(4, gap);
        return state = fresh + update * gap;
    }

    static void backward(Vec d_output, Vec &carried, Channels kept, Channels d_input, Channels d_recalled) {
        const Vec reset = kept[0], update = kept[1], fresh = kept[2], d_state = d_output + carried;
        const Vec d_fresh = d_state * (1 - update) * (1 - fresh * fresh);
        const Vec d_reset = d_fresh * kept[3] * reset * (1 - reset);
        const Vec d_update = d_state * kept[4] * update * (1 - update);
        d_input.set(0, d_reset), d_input.set(1, d_update), d_input.set(2, d_fresh);
        d_recalled.set(0, d_reset), d_recalled.set(1, d_update), d_recalled.set(2, d_fresh * reset);
        carried = d_state * update;
    }
};

template <class Cell>
struct Scan {
    const Index threads, n_rows, length, hidden, wide = Cell::GATES * hidden;
    const Index parts = parts_for(threads, n_rows, n_rows * length * wide * hidden);

    Channels part_of(float *row, Index c) const { return {row + c, hidden, hidden - c}; }
    float *token(float *tensor, Index row, Index t, Index width) const { return tensor + (row * length + t) * width; }

    void forward(float *inputs, float *weight, float *bias, float *kept, float *y) const {
        Scratch by_output(hidden, wide);
        transpose(by_output, {weight, hidden}, wide, hidden);
        in_parts(parts, n_rows, [&](Index, Index begin, Index end) {
            for (Index first = begin; first < end; first += TILE) {
                const Index rows = least(TILE, end - first);
                Scratch output(rows, hidden), state(rows, hidden), recalled(rows, wide);
                for (Index t = 0; t < length; t++) {
                    multiply(recalled, output, by_output, rows, hidden, wide, {bias, 0});
                    for (Index i = 0; i < rows; i++) {
                        float *input = token(inputs, first + i, t, wide);
                        float *own = token(kept, first + i, t, Cell::KEPT * hidden);
                        prefetch(input, 1, t + 1 < length, wide);
                        for (Index c = 0; c < hidden; c += LANES)
                            at(output[i] + c) = Cell::forward(part_of(input, c), part_of(recalled[i], c),
                                                              at(state[i] + c), part_of(own, c));
                        copy(token(y, first + i, t, hidden), output[i], hidden);
                    }
                }
            }
        });
    }

    void backward(float *weight, float *kept, float *y, float *d_y, float *d_inputs, float *d_weight,
                  float *d_bias) const {
        Scratch of_weight(parts * wide, hidden), of_bias(parts, wide);
        in_parts(parts, n_rows, [&](Index part, Index begin, Index end) {
            const Matrix total = of_weight.from(part * wide);
            for (Index first = begin; first < end; first += TILE) {
                const Index rows = least(TILE, end - first);
                Scratch d_output(rows, hidden), carried(rows, hidden), d_recalled(rows, wide), before(rows, hidden);
                for (Index t = length - 1; t >= 0; t--) {
                    for (Index i = 0; i < rows; i++) {
                        float *own = token(kept, first + i, t, Cell::KEPT * hidden);
                        prefetch(own, -1, t > 0, Cell::KEPT * hidden);
                        add(d_output[i], token(d_y, first + i, t, hidden), hidden);
                        for (Index c = 0; c < hidden; c += LANES)
                            Cell::backward(at(d_output[i] + c), at(carried[i] + c), part_of(own, c),
                                           part_of(token(d_inputs, first + i, t, wide), c), part_of(d_recalled[i], c));
                        if (t) copy(before[i], token(y, first + i, t - 1, hidden), hidden);
                    }
                    add_column_sums(of_bias[part], d_recalled, rows, wide);
                    if (!t) break;
                    multiply(total, turned(d_recalled), before, wide, rows, hidden, total);
                    multiply(d_output, d_recalled, {weight, hidden}, rows, wide, hidden);
                }
            }
        });
        add_up(d_weight, of_weight, parts, wide, hidden);
        add_up(d_bias, of_bias, parts, 1, wide);
    }
};

}  // namespace

extern "C" void recurrence(Index threads, Index gates, Index n_rows, Index length, Index hidden, float *inputs,
                           float *weight, float *bias, float *kept, float *y) {
    if (gates == LSTM::GATES) Scan<LSTM>{threads, n_rows, length, hidden}.forward(inputs, weight, bias, kept, y);
    else Scan<GRU>{threads, n_rows, length, hidden}.forward(inputs, weight, bias, kept, y);
}

extern "C" void recurrence_backward(Index threads, Index gates, Index n_rows, Index length, Index hidden,
                                    float *weight, float *kept, float *y, float *d_y, float *d_inputs,
                                    float *d_weight, float *d_bias) {
    auto run = [&](const auto &scan) { scan.backward(weight, kept, y, d_y, d_inputs, d_weight, d_bias); };
    if (gates == LSTM::GATES) run(Scan<LSTM>{threads, n_rows, length, hidden});
    else run(Scan<GRU>{threads, n_rows, length, hidden});
}
