// Softmax attention along lines of packed cells, in blocks, after FlashAttention (Dao et al., 2022).
// Queries lie along the lanes, so that a softmax needs no sum across a vector. Scores are in base 2.
#pragma once
#include "lines.h"

constexpr Index BLOCK = 64;  // of queries, and of keys
constexpr float UNSEEN = -__builtin_inff();

// One job is a group of lines and a bundle of heads: as many as fill a vector.
struct Problem {
    const Lines lines;
    const Index n, heads, head_width;
    float *const peaks;  // by head and slot, the highest score; then the same for 1 / the softmax's total
    const Index per_bundle = head_width < LANES ? least(LANES / head_width, heads) : 1;
    const Index bundles = pieces(heads, per_bundle), jobs = lines.n_groups * bundles;
    const float scale = 1 / __builtin_sqrtf(head_width);

    Index longest() const {
        Index most = 0;
        for (Index g = 0; g < lines.n_groups; g++) most = most_of(most, lines.bounds[g + 1] - lines.bounds[g]);
        return most;
    }
};

struct Job {
    const Problem &p;
    const Index number;
    const int32_t *const cells;  // each slot's row in the matrices; if null, they start with `first_slot`
    const Index first_slot = 0;
    const Index begin = p.lines.bounds[number / p.bundles], length = p.lines.bounds[number / p.bundles + 1] - begin;
    const Index first_head = number % p.bundles * p.per_bundle, heads = least(p.per_bundle, p.heads - first_head);
    const Index column = first_head * p.head_width, width = heads * p.head_width;

    Index row(Index place) const { return cells ? cells[begin + place] : begin + place - first_slot; }

    void gather(Matrix to, Matrix all, Index from, Index count, float factor = 1) const {
        for (Index c = 0; c < width; c += LANES)
            for (Index i = 0; i < count; i++)
                at(to[i] + c) = factor * load(all[row(from + i)] + column + c, width - c);
    }

    void scatter(Matrix all, Matrix rows, Index from, Index count, float factor = 1) const {
        for (Index c = 0; c < width; c += LANES)
            for (Index i = 0; i < count; i++)
                store(all[row(from + i)] + column + c, width - c, factor * at(rows[i] + c));
    }

    Index keys_seen_by(Index query) const { return p.lines.end[begin + query] - begin; }
    float *peaks(Index head, Index query) const { return p.peaks + (first_head + head) * p.n + begin + query; }
    float *shares(Index head, Index query) const { return peaks(head + p.heads, query); }

    // Hides the scores of a block that its queries may not see.
    void mask(Matrix scores, Index query, Index queries, Index key, Index keys) const {
        if (p.lines.first[begin + query + queries - 1] == begin && keys_seen_by(query) >= key + keys) return;
        for (Index q = 0; q < queries; q += LANES) {
            const Ints first = *reinterpret_cast<Ints *>(p.lines.first + begin + query + q);
            const Ints end = *reinterpret_cast<Ints *>(p.lines.end + begin + query + q);
            for (int32_t k = 0, slot = begin + key; k < keys; k++, slot++)
                at(scores[k] + q) = (first <= slot) & (slot < end) ? at(scores[k] + q) : splat(UNSEEN);
        }
    }
};

// A name that ends in _t is transposed: channels by queries.
struct Forward {
    const Index longest, width;
    Scratch k{longest, width}, v{longest, width}, rows{BLOCK, width};
    Scratch q_t{width, BLOCK}, out_t{width, BLOCK}, scores{BLOCK, BLOCK};

    void run(const Job &job, Matrix all_q, Matrix all_k, Matrix all_v, Matrix out) {
        job.gather(k, all_k, 0, job.length), job.gather(v, all_v, 0, job.length);
        for (Index query = 0; query < job.length; query += BLOCK) {
            const Index queries = least(BLOCK, job.length - query);
            job.gather(rows, all_q, query, queries, job.p.scale * LOG2_E);
            transpose(q_t, rows, queries, job.width);
            for (Index head = 0; head < job.heads; head++) attend(job, head, query, queries);
            transpose(rows, out_t, job.width, queries);
            job.scatter(out, rows, query, queries);
        }
    }

    void attend(const Job &job, Index head, Index query, Index queries) {
        const Index d = job.p.head_width, seen = job.keys_seen_by(query + queries - 1), lanes = padded(queries);
        const Matrix mixed = out_t.from(head * d);
        Vec peaks[BLOCK / LANES], totals[BLOCK / LANES];
        for (Index key = 0; key < seen; key += BLOCK) {
            const Index keys = least(BLOCK, seen - key);
            multiply(scores, k.from(key, head * d), q_t.from(head * d), keys, d, lanes);
            job.mask(scores, query, queries, key, keys);
            for (Index q = 0, i = 0; q < lanes; q += LANES, i++) {
                Vec peak = key ? peaks[i] : splat(UNSEEN), total{};
                for (Index j = 0; j < keys; j++) peak = larger(peak, at(scores[j] + q));
                for (Index j = 0; j < keys; j++) total += at(scores[j] + q) = two_to(at(scores[j] + q) - peak);
                if (key) {
                    const Vec fading = two_to(peaks[i] - peak);
                    total += totals[i] * fading;
                    for (Index c = 0; c < d; c++) at(mixed[c] + q) *= fading;
                }
                peaks[i] = peak, totals[i] = total;
            }
            multiply(mixed, turned(v.from(key, head * d)), scores, d, keys, lanes, key ? mixed : Matrix{});
        }
        for (Index q = 0, i = 0; q < lanes; q += LANES, i++) {
            const Vec share = 1 / totals[i];
            for (Index c = 0; c < d; c++) at(mixed[c] + q) *= share;
            store(job.peaks(head, query + q), queries - q, peaks[i]);
            store(job.shares(head, query + q), queries - q, share);
        }
    }
};

struct Backward {
    const Index longest, width;
    Scratch k{longest, width}, v{longest, width}, d_k{longest, width}, d_v{longest, width};
    Scratch q{BLOCK, width}, d_out{BLOCK, width}, rows{BLOCK, width};
    Scratch q_t{width, BLOCK}, d_out_t{width, BLOCK}, out_t{width, BLOCK}, d_q_t{width, BLOCK};
    Scratch weights{BLOCK, BLOCK}, d_scores{BLOCK, BLOCK};

    void run(const Job &job, const Matrix (&qkv)[3], Matrix out, Matrix all_d_out, const Matrix (&d_qkv)[3]) {
        job.gather(k, qkv[1], 0, job.length), job.gather(v, qkv[2], 0, job.length);
        std::memset(d_k.data, 0, 4 * job.length * d_k.stride), std::memset(d_v.data, 0, 4 * job.length * d_v.stride);
        for (Index query = 0; query < job.length; query += BLOCK) {
            const Index queries = least(BLOCK, job.length - query);
            job.gather(q, qkv[0], query, queries, job.p.scale * LOG2_E), transpose(q_t, q, queries, job.width);
            job.gather(d_out, all_d_out, query, queries), transpose(d_out_t, d_out, queries, job.width);
            job.gather(rows, out, query, queries), transpose(out_t, rows, queries, job.width);
            for (Index head = 0; head < job.heads; head++) attend(job, head, query, queries);
            transpose(rows, d_q_t, job.width, queries);
            job.scatter(d_qkv[0], rows, query, queries, job.p.scale);
        }
        job.scatter(d_qkv[1], d_k, 0, job.length, 1 / LOG2_E), job.scatter(d_qkv[2], d_v, 0, job.length);
    }

    void attend(const Job &job, Index head, Index query, Index queries) {
        const Index d = job.p.head_width, c0 = head * d;
        const Index seen = job.keys_seen_by(query + queries - 1), lanes = padded(queries);
        Vec expected[BLOCK / LANES];  // the mean gradient of a query's weights, under those weights
        for (Index lane = 0, i = 0; lane < lanes; lane += LANES, i++) {
            expected[i] = Vec{};
            for (Index c = c0; c < c0 + d; c++) expected[i] += at(d_out_t[c] + lane) * at(out_t[c] + lane);
        }
        for (Index key = 0; key < seen; key += BLOCK) {
            const Index keys = least(BLOCK, seen - key);
            multiply(weights, k.from(key, c0), q_t.from(c0), keys, d, lanes);
            multiply(d_scores, v.from(key, c0), d_out_t.from(c0), keys, d, lanes);
            job.mask(weights, query, queries, key, keys);
            for (Index lane = 0, i = 0; lane < lanes; lane += LANES, i++) {
                const Vec peak = load(job.peaks(head, query + lane), queries - lane), mean = expected[i];
                const Vec share = load(job.shares(head, query + lane), queries - lane);
                for (Index j = 0; j < keys; j++) {
                    const Vec weight = at(weights[j] + lane) = two_to(at(weights[j] + lane) - peak) * share;
                    at(d_scores[j] + lane) = weight * (at(d_scores[j] + lane) - mean);
                }
            }
            multiply(d_v.from(key, c0), weights, d_out.from(0, c0), keys, queries, d, d_v.from(key, c0));
            multiply(d_k.from(key, c0), d_scores, q.from(0, c0), keys, queries, d, d_k.from(key, c0));
            const Matrix d_q = d_q_t.from(c0);
            multiply(d_q, turned(k.from(key, c0)), d_scores, d, keys, lanes, key ? d_q : Matrix{});
        }
    }
};
