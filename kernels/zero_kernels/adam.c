/* Adam on the CPU: one pass reads a gradient, updates the master and the moments, and writes the weight.
 *
 * Plain C behind ctypes, so it holds no GIL and knows nothing of torch's ABI. The compiler vectorises one loop for
 * each instruction set. Every operation is rounded on its own, in the order of the Triton kernel, so the two agree
 * bit for bit: compile with -ffp-contract=off, and never with -ffast-math.
 */
#include <float.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define LINE 16    /* floats in a cache line */
#define STRIDE 64  /* elements between rounds of prefetching */
#define AHEAD 512  /* elements; the hardware's own prefetcher stops at each page's end */

enum { FP32, BF16, FP16, MASTER }; /* MASTER: the weight is the master itself */

typedef struct { /* as _segments.adam_table packs it */
    int64_t first_block, numel;
    float *master;
    void *weight;
    const void *grad;
    float *avg, *square;
    const float *factor;
    float sign, l2, gain1, beta2, gain2, correction2, eps, decay, step_size, blank;
} Row;

/* Conversions without branches, so that they vectorise. All round to nearest, ties to even. */

INLINE float from_bits(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
INLINE uint32_t to_bits(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }

INLINE float widen(uint32_t half, int type) {
    if (type == BF16) return from_bits(half << 16);
    uint32_t size = half & 0x7fff, tiny = to_bits((float)(int32_t)size * 0x1p-24f);
    uint32_t normal = (size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
    return from_bits((size < 0x400 ? tiny : normal) | (half & 0x8000) << 16);
}

INLINE uint32_t narrow(float x, int type) {
    uint32_t bits = to_bits(x), size = bits & 0x7fffffff;
    if (type == BF16) return size > 0x7f800000 ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    uint32_t tiny = to_bits(from_bits(size) + 0.5f) - to_bits(0.5f); /* 2^-24 is the last place of 0.5 */
    uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    uint32_t huge = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    return (size < 113u << 23 ? tiny : size < 143u << 23 ? normal : huge) | (bits >> 16 & 0x8000);
}

INLINE float load(const void *at, int64_t i, int type) {
    return type == FP32 ? ((const float *)at)[i] : widen(((const uint16_t *)at)[i], type);
}

/* The moment of an idle element decays until it is subnormal and stays so, which costs some CPUs 100 cycles a use. */
INLINE float flushed(float x) { return fabsf(x) < FLT_MIN ? 0.0f : x; }

INLINE void update(const Row row, float scale, int64_t start, int64_t stop, int grad_type, int weight_type, int blank) {
#pragma omp simd
    for (int64_t i = start; i < stop; i++) {
        float master = row.master[i];
        if (weight_type != MASTER && !blank) { /* a weight that is not the rounded master was written to */
            float weight = load(row.weight, i, weight_type);
            float rounded = weight_type == FP32 ? master : widen(narrow(master, weight_type), weight_type);
            master = rounded == weight ? master : weight;
        }
        float grad = load(row.grad, i, grad_type) * scale + row.l2 * master;
        float avg = row.avg[i] = flushed(row.avg[i] + row.gain1 * (grad - row.avg[i]));
        float square = row.square[i] = flushed(row.beta2 * row.square[i] + row.gain2 * grad * grad);
        master = master * row.decay - row.step_size * (avg / (sqrtf(square) * row.correction2 + row.eps));
        row.master[i] = master;
        if (weight_type == FP32) ((float *)row.weight)[i] = master;
        else if (weight_type != MASTER) ((uint16_t *)row.weight)[i] = narrow(master, weight_type);
    }
}

INLINE void prefetch(const void *array, int64_t i, int type) {
    int size = type == FP32 ? 4 : 2;
    for (int byte = 0; byte < STRIDE * size; byte += 4 * LINE)
        __builtin_prefetch((const void *)((uintptr_t)array + (i + AHEAD) * size + byte), 0, 2);
}

INLINE void sweep(const Row row, int64_t i, int64_t stop, int grad_type, int weight_type, int blank) {
    float scale = (row.factor ? *row.factor : 1.0f) * row.sign;
    for (; i + STRIDE <= stop; i += STRIDE) {
        prefetch(row.master, i, FP32), prefetch(row.avg, i, FP32), prefetch(row.square, i, FP32);
        prefetch(row.grad, i, grad_type);
        if (weight_type != MASTER) prefetch(row.weight, i, weight_type);
        update(row, scale, i, i + STRIDE, grad_type, weight_type, blank);
    }
    update(row, scale, i, stop, grad_type, weight_type, blank);
}

#define CASE(GRAD, WEIGHT) case GRAD * 4 + WEIGHT: \
    row->blank ? sweep(*row, start, stop, GRAD, WEIGHT, 1) : sweep(*row, start, stop, GRAD, WEIGHT, 0); break;
#define CASES(GRAD) CASE(GRAD, FP32) CASE(GRAD, BF16) CASE(GRAD, FP16) CASE(GRAD, MASTER)
#define VARIANT(NAME) static void NAME(const Row *row, int64_t start, int64_t stop, int types) { \
    switch (types) { CASES(FP32) CASES(BF16) CASES(FP16) } }

typedef void Variant(const Row *, int64_t, int64_t, int);
VARIANT(portable)
#ifdef __x86_64__
__attribute__((target("avx2"))) VARIANT(avx2)
__attribute__((target("avx512f,avx512bw,avx512vl,avx512dq"))) VARIANT(avx512)
static Variant *const variants[] = {portable, avx2, avx512};
#else
static Variant *const variants[] = {portable};
#endif

/* The index of the best variant that this CPU runs. */
int zero_best_variant(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")
        && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) return 2;
    if (__builtin_cpu_supports("avx2")) return 1;
#endif
    return 0;
}

/* Threads take the next block until none is left, so one that is late or shares its core holds nobody up. */

typedef struct {
    const Row *rows;
    int64_t count, block, blocks;
    int types;
    Variant *variant;
    _Atomic int64_t next;
} Job;

static void work_on(Job *job) {
    const Row *row = job->rows, *last = row + job->count - 1;
    for (int64_t block; (block = job->next++) < job->blocks;) {
        while (row < last && row[1].first_block <= block) row++;
        int64_t start = (block - row->first_block) * job->block, stop = start + job->block;
        job->variant(row, start, stop < row->numel ? stop : row->numel, job->types);
    }
}

static struct Pool {
    pthread_mutex_t caller, lock;
    pthread_cond_t posted, finished;
    Job *job;
    int threads, seats, busy; /* those started, those that may still join the job, those that work on it */
} pool;

static void reset_pool(void) { /* also in the child of a fork, which has none of the threads */
    pool = (struct Pool){.caller = PTHREAD_MUTEX_INITIALIZER, .lock = PTHREAD_MUTEX_INITIALIZER,
                         .posted = PTHREAD_COND_INITIALIZER, .finished = PTHREAD_COND_INITIALIZER};
}

__attribute__((constructor)) static void start_up(void) {
    reset_pool();
    pthread_atfork(NULL, NULL, reset_pool);
}

static void *serve(void *unused) {
    pthread_mutex_lock(&pool.lock);
    for (;;) {
        while (!pool.seats) pthread_cond_wait(&pool.posted, &pool.lock);
        pool.seats--, pool.busy++;
        Job *job = pool.job;
        pthread_mutex_unlock(&pool.lock);
        work_on(job);
        pthread_mutex_lock(&pool.lock);
        if (!--pool.busy) pthread_cond_signal(&pool.finished);
    }
    return unused;
}

void zero_adam(const Row *rows, int64_t count, int64_t block, int64_t blocks, int grad_type, int weight_type,
               int variant, int threads) {
    Job job = {rows, count, block, blocks, grad_type * 4 + weight_type, variants[variant], 0};
    int helpers = (blocks < threads ? (int)blocks : threads) - 1;
    if (helpers < 1) {
        work_on(&job);
        return;
    }
    pthread_mutex_lock(&pool.caller);
    pthread_mutex_lock(&pool.lock);
    for (pthread_t thread; pool.threads < helpers && !pthread_create(&thread, NULL, serve, NULL); pool.threads++)
        pthread_detach(thread);
    pool.job = &job, pool.seats = helpers;
    pthread_mutex_unlock(&pool.lock);
    pthread_cond_broadcast(&pool.posted);
    work_on(&job);
    pthread_mutex_lock(&pool.lock);
    pool.seats = 0;
    while (pool.busy) pthread_cond_wait(&pool.finished, &pool.lock);
    pthread_mutex_unlock(&pool.lock);
    pthread_mutex_unlock(&pool.caller);
}
