// An LSTM or a GRU over rows. Gates are in PyTorch's order.
#include "affine.h"

namespace {

constexpr Index BAND = 12;  // rows that are stepped together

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
    static constexpr Index GATES = 4, KEPT = 5;

    static Vec forward(Channels input, Channels recalled, Vec &state, Channels kept) {
        const Vec in = sigmoid(input[0] + recalled[0]), forget = sigmoid(input[1] + recalled[1]);
        const Vec fresh = tanh(input[2] + recalled[2]), out = sigmoid(input[3] + recalled[3]);
        kept.set(0, in), kept.set(1, forget), kept.set(2, fresh), kept.set(3, out), kept.set(4, state);
        state = forget * state + in * fresh;
        return out * tanh(state);
    }

    static void backward(Vec d_output, Vec &carried, Channels kept, Channels d_input, Channels d_recalled) {
        const Vec in = kept[0], forget = kept[1], fresh = kept[2], out = kept[3];
        const Vec squashed = tanh(forget * kept[4] + in * fresh);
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

// A few steps of a band of rows. Its tokens are copied to a tile, step after step.
struct Chunk {
    Index first_row, rows, length, start, steps;

    Index tokens() const { return rows * steps; }
    Index place(Index i) const { return (first_row + i % rows) * length + start + i / rows; }
    Index kept_at(Index i) const { return first_row * length + start * rows + i; }  // in the order of use

    // With `back` = 1, each token's predecessor, or zeros.
    void gather(Matrix to, const float *from, Index width, Index back = 0) const {
        for (Index i = 0; i < tokens(); i++)
            if (start + i / rows < back) std::memset(to[i], 0, 4 * width);
            else copy(to[i], from + (place(i) - back) * width, width);
    }
    void scatter(float *to, Matrix from, Index width) const {
        for (Index i = 0; i < tokens(); i++) copy(to + place(i) * width, from[i], width);
    }
};

template <class Cell>
struct Scan {
    const Index threads, n_rows, length, n_in, hidden, wide = Cell::GATES * hidden, bands = pieces(n_rows, BAND);
    const Index parts = parts_for(threads, bands, n_rows * length * wide * (n_in + hidden));

    Channels part_of(float *row, Index c) const { return {row + c, hidden, hidden - c}; }
    Layer layer(float *const *p, Index width, Index parts) const {
        return {{p[0], p[1], nullptr, nullptr}, width, wide, 0, false, parts};
    }
    Index rows_of(Index band) const { return least(BAND, n_rows - band * BAND); }
    Index chunks_of(Index band) const { return pieces(length, TILE / rows_of(band)); }
    Chunk chunk(Index band, Index number) const {
        const Index rows = rows_of(band), start = number * (TILE / rows);
        return {band * BAND, rows, length, start, least(TILE / rows, length - start)};
    }

    // `p` has the weight and bias that act on the input, and then those that act on the last output.
    void forward(float *const *p, float *x, float *kept, float *y) const {
        Layer of_input = layer(p, n_in, 0), of_output = layer(p + 2, hidden, 0);
        of_input.transposed(), of_output.transposed();
        in_parts(parts, bands, [&](Index part, Index begin, Index end) {
            Pass project{of_input, part}, recall{of_output, part};
            Scratch inputs(TILE, n_in), gates(TILE, wide), recalled(BAND, wide), outputs(TILE, hidden);
            for (Index band = begin; band < end; band++) {
                Scratch state(BAND, hidden), zeros(BAND, hidden);
                Matrix last = zeros;
                for (Index number = 0; number < chunks_of(band); number++) {
                    const Chunk own = chunk(band, number);
                    own.gather(inputs, x, n_in);
                    project.take(inputs, own.tokens()).forward(gates);
                    for (Index step = 0; step < own.tokens(); step += own.rows) {
                        recall.take(last, own.rows).forward(recalled);
                        for (Index row = 0, i = step; row < own.rows; row++, i++)
                            for (Index c = 0; c < hidden; c += LANES)
                                at(outputs[i] + c) =
                                    Cell::forward(part_of(gates[i], c), part_of(recalled[row], c), at(state[row] + c),
                                                  part_of(kept + own.kept_at(i) * Cell::KEPT * hidden, c));
                        last = outputs.from(step);
                    }
                    own.scatter(y, outputs, hidden);
                }
            }
        });
    }

    void backward(float *const *p, float *x, float *kept, float *y, float *d_y, float *d_x, float *const *d_p) const {
        const Layer of_input = layer(p, n_in, parts), of_output = layer(p + 2, hidden, parts);
        in_parts(parts, bands, [&](Index part, Index begin, Index end) {
            Pass project{of_input, part}, recall{of_output, part};
            Scratch inputs(TILE, n_in), d_gates(TILE, wide), d_recalled(TILE, wide), outputs(TILE, hidden);
            for (Index band = begin; band < end; band++) {
                Scratch carried(BAND, hidden), d_last(BAND, hidden);
                for (Index number = chunks_of(band) - 1; number >= 0; number--) {
                    const Chunk own = chunk(band, number);
                    own.gather(outputs, d_y, hidden);
                    for (Index step = own.tokens() - own.rows; step >= 0; step -= own.rows) {
                        for (Index row = 0, i = step; row < own.rows; row++, i++)
                            for (Index c = 0; c < hidden; c += LANES)
                                Cell::backward(at(outputs[i] + c) + at(d_last[row] + c), at(carried[row] + c),
                                               part_of(kept + own.kept_at(i) * Cell::KEPT * hidden, c),
                                               part_of(d_gates[i], c), part_of(d_recalled[i], c));
                        if (own.kept_at(step) >= own.rows)
                            prefetch(kept, own.kept_at(step) - own.rows, own.rows, Cell::KEPT * hidden);
                        multiply(d_last, d_recalled.from(step), {of_output.weight, hidden}, own.rows, wide, hidden);
                    }
                    own.gather(outputs, y, hidden, 1), own.gather(inputs, x, n_in);
                    recall.take(outputs, own.tokens()).to_parameters(d_recalled);
                    project.take(inputs, own.tokens()).backward(inputs, d_gates);
                    own.scatter(d_x, inputs, n_in);
                }
            }
        });
        of_input.write({d_p[0], d_p[1], nullptr, nullptr}), of_output.write({d_p[2], d_p[3], nullptr, nullptr});
    }
};

}  // namespace

extern "C" void recurrence(Index threads, Index gates, Index n_rows, Index length, Index n_in, Index hidden,
                           float *const *parameters, float *x, float *kept, float *y) {
    auto run = [&](const auto &scan) { scan.forward(parameters, x, kept, y); };
    if (gates == LSTM::GATES) run(Scan<LSTM>{threads, n_rows, length, n_in, hidden});
    else run(Scan<GRU>{threads, n_rows, length, n_in, hidden});
}

extern "C" void recurrence_backward(Index threads, Index gates, Index n_rows, Index length, Index n_in, Index hidden,
                                    float *const *parameters, float *x, float *kept, float *y, float *d_y, float *d_x,
                                    float *const *gradients) {
    auto run = [&](const auto &scan) { scan.backward(parameters, x, kept, y, d_y, d_x, gradients); };
    if (gates == LSTM::GATES) run(Scan<LSTM>{threads, n_rows, length, n_in, hidden});
    else run(Scan<GRU>{threads, n_rows, length, n_in, hidden});
}
