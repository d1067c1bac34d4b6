// out (rows, columns) = x (rows, depth) times a weight held as (panels, depth, PANEL).
#pragma once

#include <vector>

#include "matmul.h"
#include "threads.h"

struct Linear {
    Int format;  // 0 float32, 1 bfloat16, 2 float16
    const float* x;
    const void* weight;
    float* out;
    Int rows, columns, depth;
};

template <class Format>
static void linear(const Linear& op) {
    typedef typename Format::Stored Stored;
    const Int tiles = ceil_div(op.rows, MAX_ROWS), panels = ceil_div(op.columns, PANEL);
    auto first_row = [&](Int tile) { return tile * op.rows / tiles; };

    // Each tile of rows is transposed, so that the kernel reads it as one stream.
    static thread_local std::vector<float> scratch;
    if (Int(scratch.size()) < op.rows * op.depth) scratch.resize(op.rows * op.depth);
    float* transposed = scratch.data();
    parallel_for(tiles, true, [&](Int tile) {
        const Int first = first_row(tile), rows = first_row(tile + 1) - first;
        const float* from = op.x + first * op.depth;
        float* to = transposed + first * op.depth;
        if (rows == 1) return (void)memcpy(to, from, op.depth * sizeof(float));
        for (Int k = 0; k < op.depth; k++) {
            for (Int r = 0; r < rows; r++) to[k * rows + r] = from[r * op.depth + k];
        }
    });

    // One tile is bound by memory and wants long streams. Several reuse a panel from the cache.
    const Int panel_size = op.depth * PANEL;
    const Int share = tiles > 1 ? 1 : ceil_div(panels, thread_count);
    parallel_for(ceil_div(panels, share), op.rows * op.columns * op.depth > 32768, [&](Int task) {
        for (Int tile = 0; tile < tiles; tile++) {
            const Int first = first_row(tile), rows = first_row(tile + 1) - first;
            Product<Format> product{
                transposed + first * op.depth, 1, rows, static_cast<const Stored*>(op.weight), panel_size, PANEL,
                op.out + first * op.columns, op.columns, op.columns, op.depth, 2048 / Int(sizeof(Stored))};
            multiply(product, rows, task * share, smaller(panels, (task + 1) * share));
        }
    });
}

static bool execute(const Linear& op) {
    op.format == 0 ? linear<Float32>(op) : op.format == 1 ? linear<BFloat16>(op) : linear<Float16>(op);
    return true;
}
