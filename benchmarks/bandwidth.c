/* A pass over memory with next to no arithmetic: it reads and writes each element of `count` arrays once. */
#include <stdint.h>

void add_one(float *const *arrays, int count, int64_t start, int64_t stop, int ahead) {
    for (int64_t i = start; i + 64 <= stop; i += 64)
        for (int a = 0; a < count; a++) {
            float *at = arrays[a] + i;
            for (int line = 0; ahead && line < 64; line += 16) __builtin_prefetch(at + ahead + line, 0, 2);
            for (int j = 0; j < 64; j++) at[j] += 1.0f;
        }
}
