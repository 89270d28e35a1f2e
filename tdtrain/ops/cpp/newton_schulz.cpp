#include "matrix.h"

// In place on `count` matrices with no more columns than rows: x = x · (a + b·G + c·G²), where G = xᵀx.
extern "C" void newton_schulz(Index threads, Index count, Index rows, Index n, Index steps, double a, double b,
                              double c, float *matrices) {
    const Index parts = parts_for(threads, count, 2 * steps * count * rows * n * n);
    in_parts(parts, count, [&](Index, Index begin, Index end) {
        Scratch gram(n, n), factor(n, n), spare(rows, n);
        for (Index i = begin; i < end; i++) {
            const Matrix own{matrices + i * rows * n, n};
            for (Index step = 0; step < steps; step++) {
                const Matrix x = step % 2 ? spare : own;
                multiply(gram, turned(x), x, n, rows, n);
                multiply(factor, gram, gram, n, n, n);
                for (Index j = 0; j < n * gram.stride; j += LANES)
                    at(factor.data + j) = float(c) * at(factor.data + j) + float(b) * at(gram.data + j);
                for (Index j = 0; j < n; j++) factor[j][j] += a;
                multiply(step % 2 ? own : spare, x, factor, rows, n, n);
            }
            for (Index row = 0; steps % 2 && row < rows; row++) copy(own[row], spare[row], n);
        }
    });
}
