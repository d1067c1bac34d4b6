// The exact kernels. They hand other instructions to those of lossy.cpp, which are built only where a model needs them.
#include "attention.h"
#include "elementwise.h"
#include "fused.h"
#include "interpreter.h"
#include "linear.h"
#include "lora.h"
#include "recurrence.h"
#include "reductions.h"

static bool execute(const WriteCache& op) { return write_cache<Float32>(op); }
static bool execute(const Attention& op) { return attention<Float32, FloatProducts>(op); }

static bool step(const Int* words, Other other) {
    switch (words[0]) {
        case LINEAR: return decode<Linear>(words);
        case LOW_RANK: return decode<LowRank>(words);
        case WRITE_CACHE: return decode<WriteCache>(words);
        case ATTENTION: return decode<Attention>(words);
        case CONVOLVE: return decode<Convolve>(words);
        case SCAN: return decode<Scan>(words);
        case ELEMENTWISE: return decode<Elementwise>(words);
        case REDUCE: return decode<Reduce>(words);
        case NORM: return decode<Norm>(words);
        case LAYER_NORM: return decode<LayerNorm>(words);
        case ROTATE: return decode<Rotate>(words);
        case TOP_K: return decode<TopK>(words);
        case ARGMAX: return decode<Argmax>(words);
    }
    return other && !other(words, 1, thread_count, nullptr);
}
