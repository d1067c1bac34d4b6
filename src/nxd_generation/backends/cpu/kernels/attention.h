// The KV cache and causal attention. Only live positions are read, whatever the graph's context.
//
// Per slot and head, values are (length, dim) and keys are (length / PANEL, dim, PANEL): both are then panels.
#pragma once

#include "elementwise.h"
#include "product.h"
#include "threads.h"

// A (batch, heads, width, dim) tensor whose last dimension is dense.
struct Heads {
    const float* data;
    Int batch_stride, head_stride, token_stride;
    const float* at(Int row, Int head, Int token) const {
        return data + row * batch_stride + head * head_stride + token * token_stride;
    }
};

struct Cache {
    float *keys, *values;
    const Int *slots, *positions;  // (batch,) and (batch, width)
    Int num_slots, kv_heads, length, dim, batch, width;

    Int offset(Int row, Int head) const { return (slots[row] * kv_heads + head) * length * dim; }

    bool is_in_range(Int limit) const {
        for (Int i = 0; i < batch * width; i++) {
            Int slot = slots[i / width];
            if (slot < 0 || slot >= num_slots || positions[i] < 0 || positions[i] >= limit) return false;
        }
        return true;
    }
};

struct WriteCache {
    Cache cache;
    Heads key, value;
};

static bool execute(const WriteCache& op) {
    const Cache& c = op.cache;
    if (!c.is_in_range(c.length)) return false;
    parallel_for(c.kv_heads, c.batch * c.width > 16, [&](Int head) {
        for (Int row = 0; row < c.batch; row++) {
            for (Int token = 0; token < c.width; token++) {
                const Int position = c.positions[row * c.width + token];
                const float* key = op.key.at(row, head, token);
                float* column = c.keys + c.offset(row, head) + position / PANEL * c.dim * PANEL + position % PANEL;
                for (Int d = 0; d < c.dim; d++) column[d * PANEL] = key[d];
                float* value = c.values + c.offset(row, head) + position * c.dim;
                memcpy(value, op.value.at(row, head, token), c.dim * sizeof(float));
            }
        }
    });
    return true;
}

struct Attention {
    Cache cache;
    Heads query;
    float* out;  // (batch, width, heads, dim)
    Int group, window;
    double scale, softcap;
    const float* sinks;  // (heads,), or null
};

// Turns scores[first, last) into unnormalised weights and the rest of [begin, end) into zeros. Returns their sum.
static float weigh(float* scores, Int begin, Int first, Int last, Int end, float scale, float softcap, float sink) {
    if (softcap) {
        for (Int i = begin; i < end; i += LANES)
            store(scores + i, hyperbolic_tangent(load(scores + i) * (scale / softcap)));
        scale = softcap;
    }
    for (Int i = begin; i < first; i++) scores[i] = -__builtin_inff();
    for (Int i = last; i < end; i++) scores[i] = -__builtin_inff();
    Vec best = splat(-__builtin_inff()), total = {};
    for (Int i = begin; i < end; i += LANES) best = maximum(best, load(scores + i));
    float peak = best[0];
    for (int i = 1; i < LANES; i++) peak = best[i] > peak ? best[i] : peak;
    for (Int i = begin; i < end; i += LANES) {
        Vec weights = exponential((load(scores + i) - peak) * scale);
        store(scores + i, weights);
        total += weights;
    }
    return sum_lanes(total) + std::exp(sink - peak * scale);
}

// Up to MAX_ROWS queries that share a KV head, counted token by token from `first`.
static void attend(const Attention& op, Int row, Int kv_head, Int first, Int queries) {
    const Cache& c = op.cache;
    Int starts[MAX_ROWS], stops[MAX_ROWS], start = c.length, stop = 0;
    for (Int q = 0; q < queries; q++) {
        stops[q] = c.positions[row * c.width + (first + q) / op.group] + 1;
        starts[q] = op.window ? larger(0, stops[q] - op.window) : 0;
        start = smaller(start, starts[q]), stop = larger(stop, stops[q]);
    }
    const Int begin = start / PANEL * PANEL, end = ceil_div(stop, PANEL) * PANEL;
    const Int stride = end | LANES;  // no power of two, which would put every row in one cache set

    const Int padded = ceil_div(c.dim, PANEL) * PANEL;
    float *scores = scratch<float, Attention>(MAX_ROWS * (c.length + PANEL + padded)),
          *vectors = scores + MAX_ROWS * stride;
    for (Int q = 0; q < queries; q++) {
        const float* query = op.query.at(row, kv_head * op.group + (first + q) % op.group, (first + q) / op.group);
        memcpy(vectors + q * padded, query, c.dim * sizeof(float));
    }

    const float *keys = c.keys + c.offset(row, kv_head), *values = c.values + c.offset(row, kv_head);
    // The hardware sees the keys coming, so the values are fetched meanwhile.
    const Product scoring{vectors, padded, keys, c.dim * PANEL, PANEL, scores, stride, c.dim, values - keys};
    multiply(scoring, queries, begin / PANEL, end / PANEL);
    float totals[MAX_ROWS];
    for (Int q = 0; q < queries; q++) {
        const float sink = op.sinks ? op.sinks[kv_head * op.group + (first + q) % op.group] : -__builtin_inff();
        totals[q] = weigh(scores + q * stride, begin, starts[q], stops[q], end, op.scale, op.softcap, sink);
    }
    const Product mixing{scores + start, stride, values + start * c.dim, PANEL, c.dim,
                         vectors,        padded, stop - start,           512};
    multiply(mixing, queries, 0, padded / PANEL);

    for (Int q = 0; q < queries; q++) {
        const Int token = row * c.width + (first + q) / op.group;
        float* out = op.out + ((token * c.kv_heads + kv_head) * op.group + (first + q) % op.group) * c.dim;
        for (Int d = 0; d < c.dim; d++) out[d] = vectors[q * padded + d] / totals[q];
    }
}

static bool execute(const Attention& op) {
    const Cache& c = op.cache;
    // A head narrower than a panel is read past its end, into the spare block at most.
    if (!c.is_in_range(c.length - PANEL)) return false;
    const Int queries = c.width * op.group, tiles = ceil_div(queries, MAX_ROWS);
    parallel_for(c.batch * c.kv_heads * tiles, true, [&](Int task) {
        const Int head = task / tiles, tile = task % tiles, first = tile * queries / tiles;
        attend(op, head / c.kv_heads, head % c.kv_heads, first, (tile + 1) * queries / tiles - first);
    });
    return true;
}
