// Attention's instruction, and the pieces that its work is cut into: bands of queries and blocks of positions.
#pragma once

#include <cmath>

#include "cache.h"

struct Attention {
    Cache cache;
    Heads query;
    float* out;               // (batch, width, heads, dim)
    Int group, window, ring;  // with a ring, position p is in entry p % ring
    double scale, softcap;
    const float* sinks;          // (heads,), or null
    const float* bias;           // (heads, 2 * reach + 1), by a key's distance from its query; or null
    const Int* query_positions;  // (batch, width), for the bias and the window; or null if no query sees ahead
    Int reach;
    Int rounds;  // whether the products may be in bfloat16
};

constexpr Int CACHE_BLOCK = 512;     // positions
constexpr Int BAND = 32 * MAX_ROWS;  // queries that read a block while it is in the CPU's caches
constexpr Int SCORES =
    CACHE_BLOCK + LANES;  // a row of them: no power of two, which would put all rows in one cache set

struct Span {
    Int start, stop;

    bool is_empty() const { return start >= stop; }
    Span within(Span other) const { return {larger(start, other.start), smaller(stop, other.stop)}; }
    Span with(Span other) const { return {smaller(start, other.start), larger(stop, other.stop)}; }
    Span in_panels() const { return {start / PANEL * PANEL, ceil_div(stop, PANEL) * PANEL}; }
};

// Numbers the blocks. They start afresh with each lap of a ring, so that each is one run of entries.
struct Blocks {
    Int lap, per_lap;

    explicit Blocks(const Attention& op)
        : lap(op.ring ? op.ring : op.cache.length), per_lap(ceil_div(lap, CACHE_BLOCK)) {}
    Int of(Int position) const { return position / lap * per_lap + position % lap / CACHE_BLOCK; }
    Span over(Span positions) const { return {of(positions.start), of(positions.stop - 1) + 1}; }
    // The whole panels of a block that hold any of `seen`.
    Span used(Int block, Span seen) const {
        const Int lap_start = block / per_lap * lap, start = lap_start + block % per_lap * CACHE_BLOCK;
        return Span{start, smaller(start + CACHE_BLOCK, lap_start + lap)}.within(seen).in_panels();
    }
};

// Up to BAND queries of one slot and KV head. Queries are counted token by token, over all rows of the batch.
struct Band {
    Int kv_head, first, count;

    Int token(const Attention& op, Int q) const { return (first + q) / op.group; }
    Int head(const Attention& op, Int q) const { return kv_head * op.group + (first + q) % op.group; }

    template <class Format>
    Entries<Format> entries(const Attention& op, Int position) const {
        const Int slot = op.cache.slots[token(op, 0) / op.cache.width];
        return {op.cache, slot, kv_head, op.ring ? position % op.ring : position};
    }

    // Fills in the positions that each query sees, and gives those that any does.
    Span find_spans(const Attention& op, Span* spans) const {
        Span all{INT64_MAX, 0};
        for (Int q = 0, stop = 0; q < count; q++) {
            // Padding is at position 0. It takes that of the token before it, which keeps its tile's range short.
            stop = larger(q % MAX_ROWS || op.window ? stop : 0, op.cache.positions[token(op, q)] + 1);
            const Int ahead =
                op.query_positions ? op.cache.positions[token(op, q)] - op.query_positions[token(op, q)] : 0;
            spans[q] = {op.window ? larger(0, stop - ahead - op.window) : 0, stop};
            all = all.with(spans[q]);
        }
        return all;
    }
};

// A softmax over some of a query's positions. Its mixed values follow it in memory, not yet divided by `total`.
struct Partial {
    float peak, total;

    float* mixed() { return (float*)(this + 1); }
    static Int floats(Int dim) { return 2 + dim; }
    static Partial* at(float* memory, Int index, Int dim) { return (Partial*)(memory + index * floats(dim)); }

    void merge(float other_peak, float other_total, const float* __restrict other, Int dim) {
        float* __restrict own = mixed();
        if (total == 0) {
            peak = other_peak, total = other_total;
            memcpy(own, other, dim * sizeof(float));
            return;
        }
        const float highest = peak > other_peak ? peak : other_peak;
        const float kept = std::exp(peak - highest), added = std::exp(other_peak - highest);
        peak = highest, total = std::fma(total, kept, other_total * added);
        for (Int d = 0; d < dim; d++) own[d] = std::fma(own[d], kept, other[d] * added);
    }

    void finish(const Attention& op, const Band& band, Int q) {
        const Int head = band.head(op, q), dim = op.cache.dim;
        const float factor = 1 / (op.sinks ? total + std::exp(op.sinks[head] - peak) : total);
        float* out = op.out + (band.token(op, q) * op.cache.kv_heads * op.group + head) * dim;
        for (Int d = 0; d < dim; d++) out[d] = mixed()[d] * factor;
    }
};
