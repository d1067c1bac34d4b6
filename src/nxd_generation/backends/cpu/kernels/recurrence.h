// The recurrences of hybrid models; see ops/recurrence.py and ops/runs.py. They go token by token, so a row's result
// does not depend on where its prompt was cut. They read one snapshot a run, and write only those that are kept.
#pragma once

#include <algorithm>
#include <cmath>

#include "threads.h"

struct Runs {
    float* snapshots;
    const Int *slots, *starts, *counts, *sources;
    Int batch, width, num_slots, ring, margin;

    bool are_in_range() const {
        for (Int row = 0; row < batch; row++) {
            if (slots[row] < 0 || slots[row] >= num_slots || sources[row] < 0 || sources[row] > ring) return false;
            if (starts[row] < 0 || counts[row] < 0 || counts[row] > (batch - row) * width) return false;
        }
        return true;
    }

    float* snapshot(Int row, Int entry, Int size) const { return snapshots + (slots[row] * (ring + 1) + entry) * size; }

    // Whether the state after `length` tokens of the row's run stays in the ring, where, and whether it is saved.
    bool keeps(Int row, Int length) const { return length > counts[row] - ring; }
    Int entry(Int row, Int length) const { return (starts[row] + length) % ring; }
    bool saves(Int row, Int length) const { return length == counts[row] - margin; }

    // Gives zeros to the tokens that are in no run, each of `size` outputs. Returns how many are in one.
    Int clear_padding(float* out, Int size) const {
        Int end = 0, total = 0;
        for (Int row = 0; row < batch; row++) {
            if (!counts[row]) continue;
            if (end < row * width) std::fill(out + end * size, out + row * width * size, 0.0f);
            end = row * width + counts[row];
            total += counts[row];
        }
        std::fill(out + end * size, out + batch * width * size, 0.0f);
        return total;
    }
};

struct Convolve {
    Runs runs;
    const float *x, *taps;
    float* out;
    Int size, channels;
};

static bool execute(const Convolve& op) {
    constexpr Int BAND = 1024;  // channels in a task
    const Runs& runs = op.runs;
    if (!runs.are_in_range()) return false;
    const Int tokens = runs.clear_padding(op.out, op.channels);
    const Int reach = op.size - 1, bands = ceil_div(op.channels, BAND), snapshot_size = reach * op.channels;
    parallel_for(runs.batch * bands, tokens * op.channels > 32768, [&](Int task) {
        const Int row = task / bands, first = task % bands * BAND, band = smaller(BAND, op.channels - first);
        if (!runs.counts[row]) return;
        // A copy, since a long run writes over the snapshot that it starts from.
        float* earlier = scratch<float, Convolve>(reach * BAND);
        const float* source = runs.snapshot(row, runs.sources[row], snapshot_size) + first;
        for (Int i = 0; i < reach; i++) {
            if (runs.starts[row]) std::copy_n(source + i * op.channels, band, earlier + i * BAND);
            else std::fill_n(earlier + i * BAND, band, 0.0f);
        }
        const Int offset = row * runs.width * op.channels + first;
        auto input = [&](Int i) { return i < reach ? earlier + i * BAND : op.x + offset + (i - reach) * op.channels; };
        auto keep = [&](Int entry, Int length) {
            float* to = runs.snapshot(row, entry, snapshot_size) + first;
            for (Int i = 0; i < reach; i++) std::copy_n(input(length + i), band, to + i * op.channels);
        };
        for (Int token = 0; token < runs.counts[row]; token++) {
            for (Int channel = 0; channel < band; channel += LANES) {
                const Int count = smaller(LANES, band - channel);
                Vec sum = {};
                for (Int tap = 0; tap < op.size; tap++) {
                    const float* weights = op.taps + tap * op.channels + first;
                    sum += load(input(token + tap) + channel, 1, count) * load(weights + channel, 1, count);
                }
                store(op.out + offset + token * op.channels + channel, sum, 1, count);
            }
            if (runs.keeps(row, token + 1)) keep(runs.entry(row, token + 1), token + 1);
            if (runs.saves(row, token + 1)) keep(runs.ring, token + 1);
        }
    });
    return true;
}

struct Scan {
    Runs runs;
    const float *queries, *keys, *values, *log_decays, *rates;
    float* out;
    Int groups, heads, key_size, value_size;
};

// Some columns of one head's state. Columns never mix, so a band of them can stay in the nearest cache.
struct StateBand {
    float* data;
    Int stride;
    float* row(Int i) const { return data + i * stride; }
};

// One token's step, from the state `from` to `to`, for VECTORS vectors of `lanes` columns.
template <int VECTORS>
INLINE void scan_step(const Scan& op, Int token, Int head, Int column, Int lanes, StateBand from, StateBand to) {
    const Int of_head = token * op.heads + head, of_group = of_head / (op.heads / op.groups), key_size = op.key_size;
    const float *query = op.queries + of_group * key_size, *key = op.keys + of_group * key_size;
    const float* value = op.values + of_head * op.value_size + column;
    // A subnormal factor would slow every product down.
    const float decay = op.log_decays[of_head] < -60.0f ? 0.0f : std::exp(op.log_decays[of_head]);
    Vec updates[VECTORS], outputs[VECTORS] = {};
    for (int v = 0; v < VECTORS; v++) updates[v] = load(value + v * LANES, 1, lanes);
    if (op.rates) {
        Vec answers[VECTORS] = {};
        for (Int i = 0; i < key_size; i++) {
            for (int v = 0; v < VECTORS; v++) answers[v] += key[i] * load(from.row(i) + v * LANES, 1, lanes);
        }
        for (int v = 0; v < VECTORS; v++) updates[v] = op.rates[of_head] * (updates[v] - decay * answers[v]);
    }
    for (Int i = 0; i < key_size; i++) {
        const float key_i = key[i], query_i = query[i];
        for (int v = 0; v < VECTORS; v++) {
            const Vec state = decay * load(from.row(i) + v * LANES, 1, lanes) + key_i * updates[v];
            store(to.row(i) + v * LANES, state, 1, lanes);
            outputs[v] += query_i * state;
        }
    }
    float* out = op.out + of_head * op.value_size + column;
    for (int v = 0; v < VECTORS; v++) store(out + v * LANES, outputs[v], 1, lanes);
}

template <int VECTORS>
INLINE void scan_band(const Scan& op, Int row, Int head, Int column, Int lanes) {
    const Runs& runs = op.runs;
    const Int head_size = op.key_size * op.value_size;
    auto snapshot = [&](Int entry) {
        return StateBand{runs.snapshot(row, entry, op.heads * head_size) + head * head_size + column, op.value_size};
    };
    // Aligned, or every vector would straddle two cache lines.
    const StateBand working = {(float*)scratch<Vec, Scan>(op.key_size * VECTORS), VECTORS * LANES};
    if (!runs.starts[row]) std::fill_n(working.data, op.key_size * working.stride, 0.0f);
    StateBand from = runs.starts[row] ? snapshot(runs.sources[row]) : working;
    for (Int length = 1; length <= runs.counts[row]; length++) {
        const StateBand to = runs.keeps(row, length) ? snapshot(runs.entry(row, length)) : working;
        scan_step<VECTORS>(op, row * runs.width + length - 1, head, column, lanes, from, to);
        if (runs.saves(row, length)) {
            for (Int i = 0; i < op.key_size; i++) std::copy_n(to.row(i), VECTORS * lanes, snapshot(runs.ring).row(i));
        }
        from = to;
    }
}

static bool execute(const Scan& op) {
    const Runs& runs = op.runs;
    if (!runs.are_in_range()) return false;
    const Int tokens = runs.clear_padding(op.out, op.heads * op.value_size);
    parallel_for(runs.batch * op.heads, tokens * op.heads * op.key_size * op.value_size > 32768, [&](Int task) {
        const Int row = task / op.heads, head = task % op.heads;
        if (!runs.counts[row]) return;
        Int column = 0;
        for (; column + 4 * LANES <= op.value_size; column += 4 * LANES) scan_band<4>(op, row, head, column, LANES);
        for (; column + 2 * LANES <= op.value_size; column += 2 * LANES) scan_band<2>(op, row, head, column, LANES);
        for (; column < op.value_size; column += LANES)
            scan_band<1>(op, row, head, column, smaller(LANES, op.value_size - column));
    });
    return true;
}
