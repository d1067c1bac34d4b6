// The small float32 operations between matmuls. In PyTorch, dispatching one costs more than computing it.
#pragma once

#include <cmath>

#include "threads.h"

struct Strided {
    float* data;
    Int strides[4];
    float* row(Int i, Int j, Int k) const { return data + i * strides[0] + j * strides[1] + k * strides[2]; }
};

// In the order of FUNCTIONS in instructions.py.
enum Function : Int { COPY, ADD, SUB, MUL, DIV, NEG, SQUARE, CUBE, RSQRT, EXP, SILU, TANH, GATE, GELU, GELU_TANH };

struct Elementwise {
    Function function;
    Int shape[4];
    Strided out, a, b;
};

template <class Apply>
static void each(const Elementwise& op, Apply apply) {
    const Int rows = op.shape[0] * op.shape[1] * op.shape[2], width = op.shape[3];
    const Int out_step = op.out.strides[3], a_step = op.a.strides[3], b_step = op.b.strides[3];
    const Int tasks = rows * width > 32768 ? thread_count : 1;
    parallel_for(tasks, true, [&](Int task) {
        // Many rows are shared out whole, and a few long ones by columns.
        const bool by_rows = rows >= tasks;
        const Int first = by_rows ? task * rows / tasks : 0, last = by_rows ? (task + 1) * rows / tasks : rows;
        const Int begin = by_rows ? 0 : task * width / tasks, end = by_rows ? width : (task + 1) * width / tasks;
        Int i = first / op.shape[2] / op.shape[1], j = first / op.shape[2] % op.shape[1], k = first % op.shape[2];
        for (Int row = first; row < last; row++) {
            float* out = op.out.row(i, j, k);
            const float *a = op.a.row(i, j, k), *b = op.b.row(i, j, k);
            Int column = begin;
            if (out_step == 1 && a_step == 1 && b_step == 1) {
                for (; column + LANES <= end; column += LANES)
                    store(out + column, apply(load(a + column), load(b + column)));
            }
            for (; column < end; column += LANES) {
                const Int count = smaller(LANES, end - column);
                Vec result = apply(load(a + column * a_step, a_step, count), load(b + column * b_step, b_step, count));
                store(out + column * out_step, result, out_step, count);
            }
            if (++k < op.shape[2]) continue;
            k = 0;
            if (++j == op.shape[1]) j = 0, i++;
        }
    });
}

INLINE Vec inverse_root(Vec x) {
    for (int i = 0; i < LANES; i++) x[i] = 1.0f / std::sqrt(x[i]);
    return x;
}

INLINE Vec hyperbolic_tangent(Vec x) {
    // Near 0 the quotient would cancel, and the series is exact to float32.
    Vec square = x * x;
    Vec series =
        x + x * square * (-1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315 + square * (62.0f / 2835))));
    return choose(square < splat(0.0625f), series, 1.0f - 2.0f / (exponential(x + x) + 1.0f));
}

// x times the normal distribution's share below it. The tail is Numerical Recipes' fit of erfc, within 1.2e-7 of it.
INLINE Vec gelu(Vec x) {
    const Vec z = maximum(x, -x) * 0.70710678f, t = 1.0f / (1.0f + 0.5f * z);
    const float coefficients[] = {-0.82215223f, 1.48851587f, -1.13520398f, 0.27886807f, -0.18628806f,
                                  0.09678418f,  0.37409196f, 1.00002368f,  -1.26551223f};
    Vec series = splat(0.17087277f);
    for (float coefficient : coefficients) series = series * t + coefficient;
    const Vec tail = 0.5f * t * exponential(series - z * z);
    return x * choose(x < Vec{}, tail, 1.0f - tail);
}

// PyTorch's `approximate="tanh"`, with (1 + tanh(y)) / 2 written as the logistic function of 2 y.
INLINE Vec approximate_gelu(Vec x) { return x / (1.0f + exponential(-1.59576912f * (x + 0.044715f * x * x * x))); }

static bool execute(const Elementwise& op) {
    switch (op.function) {
        case COPY: each(op, [](Vec a, Vec) { return a; }); break;
        case ADD: each(op, [](Vec a, Vec b) { return a + b; }); break;
        case SUB: each(op, [](Vec a, Vec b) { return a - b; }); break;
        case MUL: each(op, [](Vec a, Vec b) { return a * b; }); break;
        case DIV: each(op, [](Vec a, Vec b) { return a / b; }); break;
        case NEG: each(op, [](Vec a, Vec) { return -a; }); break;
        case SQUARE: each(op, [](Vec a, Vec) { return a * a; }); break;
        case CUBE: each(op, [](Vec a, Vec) { return a * a * a; }); break;
        case RSQRT: each(op, [](Vec a, Vec) { return inverse_root(a); }); break;
        case EXP: each(op, [](Vec a, Vec) { return exponential(a); }); break;
        case SILU: each(op, [](Vec a, Vec) { return a / (1.0f + exponential(-a)); }); break;
        case GATE: each(op, [](Vec a, Vec b) { return a / (1.0f + exponential(-a)) * b; }); break;
        case GELU: each(op, [](Vec a, Vec) { return gelu(a); }); break;
        case GELU_TANH: each(op, [](Vec a, Vec) { return approximate_gelu(a); }); break;
        case TANH: each(op, [](Vec a, Vec) { return hyperbolic_tangent(a); }); break;
    }
    return true;
}
