// A register of floats, and functions of one. Only this file differs between AVX2 and AVX-512.
#pragma once
#include <immintrin.h>

#include <cstdint>

using Index = int64_t;

#ifdef __AVX512F__
constexpr Index LANES = 16, REGISTERS = 32;
#else
constexpr Index LANES = 8, REGISTERS = 16;
#endif

using Vec = float __attribute__((vector_size(4 * LANES), aligned(4)));
using Ints = int32_t __attribute__((vector_size(4 * LANES), aligned(4)));

#define UNROLLED _Pragma("GCC unroll 16")

inline Vec splat(float x) { return x - Vec{}; }
inline Vec &at(float *p) { return *reinterpret_cast<Vec *>(p); }
inline Vec at(const float *p) { return *reinterpret_cast<const Vec *>(p); }

inline float sum_of_8(__m256 v) {
    __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

// `larger` gives its second argument if either is NaN, so a NaN there is never lost.
#ifdef __AVX512F__
inline Vec load_few(const float *p, Index n) { return _mm512_maskz_loadu_ps((1 << n) - 1, p); }
inline void store_few(float *p, Index n, Vec v) { _mm512_mask_storeu_ps(p, (1 << n) - 1, v); }
inline Vec larger(Vec a, Vec b) { return _mm512_max_ps(a, b); }
inline Vec root(Vec v) { return _mm512_sqrt_ps(v); }
inline float sum(Vec v) { return sum_of_8(_mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1)); }
inline void interleave(Vec a, Vec b, Vec &low, Vec &high) {
    const Ints picks = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    low = _mm512_permutex2var_ps(a, __m512i(picks), b);
    high = _mm512_permutex2var_ps(a, __m512i(picks + 8), b);
}
#else
inline __m256i first_lanes(Index n) { return __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(n)); }
inline Vec load_few(const float *p, Index n) { return _mm256_maskload_ps(p, first_lanes(n)); }
inline void store_few(float *p, Index n, Vec v) { _mm256_maskstore_ps(p, first_lanes(n), v); }
inline Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec root(Vec v) { return _mm256_sqrt_ps(v); }
inline float sum(Vec v) { return sum_of_8(v); }
inline void interleave(Vec a, Vec b, Vec &low, Vec &high) {
    Vec fronts = _mm256_unpacklo_ps(a, b), backs = _mm256_unpackhi_ps(a, b);
    low = _mm256_permute2f128_ps(fronts, backs, 0x20);
    high = _mm256_permute2f128_ps(fronts, backs, 0x31);
}
#endif

// These touch no more than the `left` values that remain in a row. Spare lanes read as 0.
inline Vec load(const float *p, Index left) { return left >= LANES ? at(p) : load_few(p, left); }
inline void store(float *p, Index left, Vec v) { left >= LANES ? void(at(p) = v) : store_few(p, left, v); }
inline void add_to(float *p, Index left, Vec v) { store(p, left, load(p, left) + v); }

inline void transpose(Vec (&square)[LANES]) {
    UNROLLED for (Index round = 1; round < LANES; round *= 2) {
        Vec next[LANES];
        UNROLLED for (Index i = 0; i < LANES / 2; i++)
            interleave(square[i], square[i + LANES / 2], next[2 * i], next[2 * i + 1]);
        UNROLLED for (Index i = 0; i < LANES; i++) square[i] = next[i];
    }
}

constexpr float LOG2_E = 1.442695041f;

// 2^x for x up to 127, within 2e-7 of its value. From -127 down it is exactly 0.
inline Vec two_to(Vec x) {
    constexpr float ROUNDER = 0x1.8p23f + 127;  // adding it leaves the biased exponent in the lowest bits
    x = larger(splat(-127), x);
    Vec shifted = x + ROUNDER, f = x - (shifted - ROUNDER);
    Vec p = (((1.32647271e-3f * f + 9.67151265e-3f) * f + 5.55073374e-2f) * f + 0.240222421f) * f + 0.693146978f;
    return (p * f + 1) * Vec(Ints(shifted) << 23);
}

inline Vec sigmoid(Vec x) { return 1 / (1 + two_to(-larger(splat(-126), x * LOG2_E))); }
inline Vec tanh(Vec x) { return 2 * sigmoid(2 * x) - 1; }

// The normal distribution at x, within 1e-7: Abramowitz and Stegun, formula 26.2.17.
struct Normal {
    Vec density, below;
    explicit Normal(Vec x) : density(0.3989422804f * two_to(x * x * (-LOG2_E / 2))) {
        Vec t = 1 / (1 + 0.2316419f * larger(-x, x));
        Vec p = (((1.330274429f * t - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f) * t + 0.31938153f;
        Vec tail = density * t * p;
        below = x > 0 ? 1 - tail : tail;
    }
};
