#include "matrix.h"

namespace {

struct Product {
    Matrix out;
    LeftFactor left;
    Matrix right, start;
    Index inner, columns;
};

// A tile of the output stays in registers. With FEW, it is the last columns, which do not fill a vector.
template <int HEIGHT, int VECTORS, bool FEW>
inline void tile(const Product &p, Index row, Index column) {
    const Index width = FEW ? p.columns - column : LANES, down = p.left.down;
    const float *left = p.left.data + row * down, *right = p.right.data + column;
    Vec totals[HEIGHT][VECTORS];
    UNROLLED for (int i = 0; i < HEIGHT; i++) UNROLLED for (int j = 0; j < VECTORS; j++) totals[i][j] = Vec{};
    for (Index k = p.inner; k; k--, left += p.left.across, right += p.right.stride) {
        Vec factors[VECTORS];
        UNROLLED for (int j = 0; j < VECTORS; j++) factors[j] = FEW ? load_few(right, width) : at(right + j * LANES);
        UNROLLED for (int i = 0; i < HEIGHT; i++)
            UNROLLED for (int j = 0; j < VECTORS; j++) totals[i][j] += left[i * down] * factors[j];
    }
    const Matrix out = p.out.from(row, column), start = p.start.from(row, column);
    if (start.data)
        UNROLLED for (int i = 0; i < HEIGHT; i++) UNROLLED for (int j = 0; j < VECTORS; j++)
            totals[i][j] += FEW ? load_few(start[i], width) : at(start[i] + j * LANES);
    UNROLLED for (int i = 0; i < HEIGHT; i++) UNROLLED for (int j = 0; j < VECTORS; j++)
        FEW ? store_few(out[i], width, totals[i][j]) : void(at(out[i] + j * LANES) = totals[i][j]);
}

template <int HEIGHT, int VECTORS, bool FEW = false>
void strip(const Product &p, Index row, Index rows, Index column) {
    for (; row + HEIGHT <= rows; row += HEIGHT) tile<HEIGHT, VECTORS, FEW>(p, row, column);
    if constexpr (HEIGHT > 1)
        if (row < rows) strip<(HEIGHT > 4 ? 4 : HEIGHT / 2), VECTORS, FEW>(p, row, rows, column);
}

}  // namespace

void multiply(Matrix out, LeftFactor left, Matrix right, Index rows, Index inner, Index columns, Matrix start) {
    const Product p{out, left, right, start, inner, columns};
    Index column = 0;
    if constexpr (REGISTERS == 32)
        for (; column + 4 * LANES <= columns; column += 4 * LANES) strip<6, 4>(p, 0, rows, column);
    for (; column + 2 * LANES <= columns; column += 2 * LANES) strip<REGISTERS == 32 ? 8 : 6, 2>(p, 0, rows, column);
    for (; column + LANES <= columns; column += LANES) strip<8, 1>(p, 0, rows, column);
    if (column < columns) strip<8, 1, true>(p, 0, rows, column);
}

void transpose(Matrix out, Matrix in, Index rows, Index columns) {
    for (Index row = 0; row < rows; row += LANES)
        for (Index column = 0; column < columns; column += LANES) {
            Vec square[LANES];
            UNROLLED for (Index i = 0; i < LANES; i++)
                square[i] = row + i < rows ? load(in[row + i] + column, columns - column) : Vec{};
            transpose(square);
            UNROLLED for (Index i = 0; i < LANES; i++)
                if (column + i < columns) at(out[column + i] + row) = square[i];
        }
}

void add_up(float *out, Matrix blocks, Index parts, Index rows, Index columns) {
    for (Index row = 0; out && row < rows; row++)
        for (Index c = 0; c < columns; c += LANES) {
            Vec total{};
            for (Index part = 0; part < parts; part++) total += at(blocks[part * rows + row] + c);
            store(out + row * columns + c, columns - c, total);
        }
}
