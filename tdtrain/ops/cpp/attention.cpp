// Attention alone, on queries, keys and values that lie in memory.
#include "attention.h"

namespace {

template <class Pass, class... Arguments>
void run_jobs(Index threads, const Problem &p, const Arguments &...arguments) {
    const Index longest = p.longest(), work = 4 * p.n * padded(longest) * p.heads * p.head_width;
    in_parts(parts_for(threads, p.jobs, work), p.jobs, [&](Index, Index begin, Index end) {
        Pass pass{longest, p.per_bundle * p.head_width};
        for (Index number = begin; number < end; number++) pass.run(Job{p, number, p.lines.cell}, arguments...);
    });
}

}  // namespace

// The rows of q, k and v, and of their gradients, lie `stride` apart.
extern "C" void attention(Index threads, int32_t *table, Index n, Index heads, Index head_width, float *peaks,
                          float *out, float *q, Index q_stride, float *k, Index k_stride, float *v, Index v_stride) {
    const Problem p{{table, n}, n, heads, head_width, peaks};
    run_jobs<Forward>(threads, p, Matrix{q, q_stride}, Matrix{k, k_stride}, Matrix{v, v_stride},
                      Matrix{out, heads * head_width});
}

extern "C" void attention_backward(Index threads, int32_t *table, Index n, Index heads, Index head_width,
                                   float *peaks, float *out, float *d_out, float *q, Index q_stride, float *k,
                                   Index k_stride, float *v, Index v_stride, float *d_q, float *d_k, float *d_v) {
    const Problem p{{table, n}, n, heads, head_width, peaks};
    const Matrix qkv[] = {{q, q_stride}, {k, k_stride}, {v, v_stride}};
    const Matrix d_qkv[] = {{d_q, q_stride}, {d_k, k_stride}, {d_v, v_stride}};
    run_jobs<Backward>(threads, p, qkv, Matrix{out, heads * head_width}, Matrix{d_out, heads * head_width}, d_qkv);
}
