// This machine's limits, for peers.py: prints GB/s read from memory, then float32 GFLOP/s. Usage: limits THREADS
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "../src/nxd_generation/backends/cpu/kernels/simd.h"

constexpr Int BYTES = Int(1) << 30, STREAMS = 4, SUMS = 6, STEPS = 20'000'000;
volatile float sink;

// The median of several runs, in each of which every thread calls work(its number).
template <class Work>
double seconds(int threads, Work work) {
    double times[9];
    for (double& time : times) {
        time = -omp_get_wtime();
#pragma omp parallel num_threads(threads)
        sink = work(omp_get_thread_num());
        time += omp_get_wtime();
    }
    std::sort(times, times + 9);
    return times[4];
}

int main(int, char** arguments) {
    const int threads = atoi(arguments[1]);
    char* memory = (char*)mmap(nullptr, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
#ifdef MADV_HUGEPAGE
    madvise(memory, BYTES, MADV_HUGEPAGE);
#endif
    memset(memory, 0, BYTES);
    const Int stream = (BYTES / threads / STREAMS / 64 - 33) * 64;
    const double reading = seconds(threads, [&](int thread) {
        Vec sums[STREAMS] = {};
        for (Int at = 0; at < stream; at += sizeof(Vec)) {
            for (Int i = 0; i < STREAMS; i++) sums[i] += load(memory + (thread * STREAMS + i) * stream + at);
        }
        return sum_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
    });
    const double computing = seconds(threads, [&](int) {
        Vec sums[SUMS][2], total = {};
#pragma GCC unroll 6
        for (Int i = 0; i < SUMS; i++) sums[i][0] = splat(i), sums[i][1] = splat(i + SUMS);
        const Vec factor = load(memory);
        for (Int step = 0; step < STEPS; step++) {
#pragma GCC unroll 6
            for (Int i = 0; i < SUMS; i++) multiply_add(sums[i], factor, factor, factor);
        }
#pragma GCC unroll 6
        for (Int i = 0; i < SUMS; i++) total += sums[i][0] + sums[i][1];
        return sum_lanes(total);
    });
    printf("%f %f\n", threads * STREAMS * stream / reading / 1e9, threads * STEPS * SUMS * 4. * LANES / computing / 1e9);
}
