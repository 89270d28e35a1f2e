// Views of matrices, their product, and sharing work between threads.
#pragma once
#include <cstdlib>
#include <cstring>

#include "vector.h"

inline Index least(Index a, Index b) { return a < b ? a : b; }
inline Index most_of(Index a, Index b) { return a < b ? b : a; }
inline Index pieces(Index n, Index size) { return (n + size - 1) / size; }
inline Index padded(Index n) { return pieces(n, LANES) * LANES; }

struct Matrix {
    float *data = nullptr;
    Index stride = 0;  // 0 repeats one row

    float *operator[](Index row) const { return data + row * stride; }
    Matrix from(Index row, Index column = 0) const { return data ? Matrix{(*this)[row] + column, stride} : *this; }
};

// A product reads its left factor a number at a time, so that one may lie either way.
struct LeftFactor {
    const float *data;
    Index down, across;

    LeftFactor(const float *data, Index down, Index across) : data(data), down(down), across(across) {}
    LeftFactor(Matrix m) : LeftFactor(m.data, m.stride, 1) {}
};
inline LeftFactor turned(Matrix m) { return {m.data, 1, m.stride}; }

// A matrix of zeros that owns its memory. Its rows are whole vectors.
struct Scratch : Matrix {
    Scratch(Index rows, Index columns) { reset(rows, columns); }
    void reset(Index rows, Index columns) {
        std::free(data);
        stride = padded(columns);
        Index bytes = 64 * pieces(4 * rows * stride + 1, 64);
        data = static_cast<float *>(std::memset(std::aligned_alloc(64, bytes), 0, bytes));
    }
    Scratch(const Scratch &) = delete;
    ~Scratch() { std::free(data); }
};

inline void copy(float *to, const float *from, Index n) {
    for (Index i = 0; i < n; i += LANES) store(to + i, n - i, load(from + i, n - i));
}

inline void add(float *to, const float *from, Index n) {
    for (Index i = 0; i < n; i += LANES) add_to(to + i, n - i, load(from + i, n - i));
}

// Starts fetching rows from memory, which takes as long as a narrow layer's arithmetic.
inline void prefetch(const float *matrix, Index first, Index rows, Index width) {
    for (Index i = first * width; i < (first + rows) * width; i += 16) __builtin_prefetch(matrix + i, 0, 2);
}

// out = left · right + start, where left is rows × inner. `start` may be `out` itself.
void multiply(Matrix out, LeftFactor left, Matrix right, Index rows, Index inner, Index columns, Matrix start = {});

// out = the transpose of `in`, which is rows × columns. It writes whole vectors.
void transpose(Matrix out, Matrix in, Index rows, Index columns);

inline void add_column_sums(float *totals, Matrix m, Index rows, Index columns) {
    const float one = 1;
    multiply({totals, 0}, {&one, 0, 0}, m, 1, rows, columns, {totals, 0});
}

// out = the sum of `parts` blocks of rows × columns that lie one below another. A null `out` is skipped.
void add_up(float *out, Matrix blocks, Index parts, Index rows, Index columns);

// Calls work(part, begin, end) for even shares of `count` items, each in a thread.
template <class Work>
void in_parts(Index parts, Index count, Work work) {
#pragma omp parallel for num_threads(parts) if (parts > 1)
    for (Index part = 0; part < parts; part++) {
        unsigned mode = _mm_getcsr();
        _mm_setcsr(mode | 0x8040);  // denormal floats become 0, since some CPUs take 100 times as long on them
        work(part, count * part / parts, count * (part + 1) / parts);
        _mm_setcsr(mode);
    }
}

// A thread is only worth waking for about a million multiplications.
inline Index parts_for(Index threads, Index count, Index multiplications) {
    return least(least(threads, count), 1 + (multiplications >> 20));
}
