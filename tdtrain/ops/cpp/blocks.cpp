// Whole residual blocks: x + last(middle(first(norm(x)))), where the middle is a GELU or attention.
// A tile goes through all of it in the cache. The backward pass works out `first` again, which for a narrow
// model is quicker than fetching it from memory. Without `adds`, the block leaves x out of the sum.
#include "affine.h"
#include "attention.h"

namespace {

struct Block {
    Layer first, last;

    // `p` has the weight and bias of `first`, the norm's gain and shift, and the weight and bias of `last`.
    Block(float *const *p, Index width, Index hidden, bool gelu, float eps, Index parts)
        : first{{p[0], p[1], p[2], p[3]}, width, hidden, eps, false, parts},
          last{{p[4], p[5], nullptr, nullptr}, gelu ? hidden : width, width, 0, gelu, parts} {
        first.transposed();
        if (!parts) last.transposed();
    }

    void write(float *const *d) const {
        first.write({d[0], d[1], d[2], d[3]});
        last.write({d[4], d[5], nullptr, nullptr});
    }
};

// Whole groups of lines, as many as fit, copied to rows that lie together.
struct LineTile {
    const Problem &p;
    const Index most_rows, width = p.heads * p.head_width;
    Index group = 0, end_group = 0, slot = 0, rows = 0;

    // The next tile that starts at `end_group` and ends by `limit`, if there is one.
    bool advance(Index limit) {
        group = end_group, slot = p.lines.bounds[group];
        while (end_group < limit && p.lines.bounds[end_group + 1] - slot <= most_rows) end_group++;
        rows = p.lines.bounds[end_group] - slot;
        return rows;
    }

    void gather(Matrix to, const float *cells) const {
        for (Index i = 0; i < rows; i++) copy(to[i], cells + p.lines.cell[slot + i] * width, width);
        for (Index i = slot + rows; i < least(slot + 2 * rows, p.n); i++)
            for (Index c = 0; c < width; c += 16) __builtin_prefetch(cells + p.lines.cell[i] * width + c, 0, 2);
    }

    void scatter(float *cells, Matrix from, Matrix plus) const {
        for (Index i = 0; i < rows; i++)
            for (Index c = 0; c < width; c += LANES) {
                const Vec v = plus.data ? at(from[i] + c) + at(plus[i] + c) : at(from[i] + c);
                store(cells + p.lines.cell[slot + i] * width + c, width - c, v);
            }
    }

    template <class Attention, class... Arguments>
    void attend(Attention &attention, const Arguments &...arguments) const {
        for (Index job = group * p.bundles; job < end_group * p.bundles; job++)
            attention.run(Job{p, job, nullptr, slot}, arguments...);
    }
};

}  // namespace

extern "C" void mlp_block(Index threads, Index n, Index width, Index hidden, double eps, Index adds,
                          float *const *parameters, float *x, float *y) {
    const Block block(parameters, width, hidden, true, eps, 0);
    const Index tiles = pieces(n, TILE);
    in_parts(parts_for(threads, tiles, 2 * n * width * hidden), tiles, [&](Index part, Index begin, Index end) {
        Pass up{block.first, part}, down{block.last, part};
        Scratch inner(TILE, hidden);
        for_tiles(begin, end, n, [&](Index first, Index rows) {
            up.take({x + first * width, width}, rows).forward(inner);
            prefetch(x, first + rows, least(TILE, n - first - rows), width);
            down.take(inner, rows).forward({y + first * width, width});
            if (adds) add(y + first * width, x + first * width, rows * width);
        });
    });
}

extern "C" void mlp_block_backward(Index threads, Index n, Index width, Index hidden, double eps, Index adds,
                                   float *const *parameters, float *x, float *d_y, float *d_x,
                                   float *const *gradients) {
    const Index tiles = pieces(n, TILE), parts = parts_for(threads, tiles, 2 * n * width * hidden);
    const Block block(parameters, width, hidden, true, eps, parts);
    in_parts(parts, tiles, [&](Index part, Index begin, Index end) {
        Pass up{block.first, part}, down{block.last, part};
        Scratch inner(TILE, hidden);
        for_tiles(begin, end, n, [&](Index first, Index rows) {
            up.take({x + first * width, width}, rows).forward(inner);
            prefetch(x, first + rows, least(TILE, n - first - rows), width);
            down.take(inner, rows).backward(inner, {d_y + first * width, width});
            prefetch(d_y, first + rows, least(TILE, n - first - rows), width);
            up.backward({d_x + first * width, width}, inner);
            if (adds) add(d_x + first * width, d_y + first * width, rows * width);
        });
    });
    block.write(gradients);
}

// `mixed` is the attention's output, in the order of the slots.
extern "C" void attention_block(Index threads, int32_t *table, Index n, Index width, Index heads, double eps,
                                Index adds, float *const *parameters, float *x, float *peaks, float *mixed, float *y) {
    const Problem p{{table, n}, n, heads, width / heads, peaks};
    const Block block(parameters, width, 3 * width, false, eps, 0);
    const Index longest = p.longest(), most = most_of(longest, TILE), groups = p.lines.n_groups;
    in_parts(parts_for(threads, groups, 8 * n * width * width), groups, [&](Index part, Index begin, Index end) {
        Pass to_qkv{block.first, part, most}, out{block.last, part, most};
        Scratch input(most, width), qkv(most, 3 * width), output(most, width);
        Forward attention{longest, p.per_bundle * p.head_width};
        for (LineTile tile{p, most, width, begin, begin}; tile.advance(end);) {
            const Matrix own{mixed + tile.slot * width, width};
            tile.gather(input, x);
            to_qkv.take(input, tile.rows).forward(qkv);
            tile.attend(attention, qkv.from(0), qkv.from(0, width), qkv.from(0, 2 * width), own);
            out.take(own, tile.rows).forward(output);
            tile.scatter(y, output, adds ? input : Matrix{});
        }
    });
}

extern "C" void attention_block_backward(Index threads, int32_t *table, Index n, Index width, Index heads,
                                         double eps, Index adds, float *const *parameters, float *x, float *peaks,
                                         float *mixed, float *d_y, float *d_x, float *const *gradients) {
    const Problem p{{table, n}, n, heads, width / heads, peaks};
    const Index longest = p.longest(), most = most_of(longest, TILE), groups = p.lines.n_groups;
    const Index parts = parts_for(threads, groups, 8 * n * width * width);
    const Block block(parameters, width, 3 * width, false, eps, parts);
    in_parts(parts, groups, [&](Index part, Index begin, Index end) {
        Pass to_qkv{block.first, part, most}, out{block.last, part, most};
        Scratch input(most, width), qkv(most, 3 * width), d_output(most, width), d_qkv(most, 3 * width);
        Scratch d_mixed(most, width);
        const Matrix thirds[] = {qkv, qkv.from(0, width), qkv.from(0, 2 * width)};
        const Matrix d_thirds[] = {d_qkv, d_qkv.from(0, width), d_qkv.from(0, 2 * width)};
        Backward attention{longest, p.per_bundle * p.head_width};
        for (LineTile tile{p, most, width, begin, begin}; tile.advance(end);) {
            const Matrix own{mixed + tile.slot * width, width};
            tile.gather(input, x);
            prefetch(mixed, tile.slot, tile.rows, width);
            to_qkv.take(input, tile.rows).forward(qkv);
            tile.gather(d_output, d_y);
            out.take(own, tile.rows).backward(d_mixed, d_output);
            tile.attend(attention, thirds, own, d_mixed.from(0), d_thirds);
            to_qkv.backward(input, d_qkv);
            tile.scatter(d_x, input, adds ? d_output : Matrix{});
        }
    });
    block.write(gradients);
}
