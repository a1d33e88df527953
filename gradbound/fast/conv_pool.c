/* A square convolution, ReLU and 2x2 max-pooling as one float32 operation, channels last.
 *
 * Only the winner of a pooling window gets a gradient, and only if it is positive, so both
 * backward passes skip about seven eighths of the work of a dense convolution.
 * The sizes are compile-time constants, which keeps the accumulators in registers:
 * CIN, COUT, SIZE and PAD of the convolution, SIDE of the input, and LANES (floats in a vector).
 */
#include <stdint.h>
#include <string.h>

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t mask __attribute__((vector_size(4 * LANES)));

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define VECTORS(floats) (((floats) + LANES - 1) / LANES)
#define WIDE (SIDE + 2 * PAD)
#define HALF ((WIDE - SIZE + 1) / 2)
#define CELLS (HALF * HALF)
#define PITCH (WIDE * CIN)              /* floats in a row of the zero-padded image */
#define PADDED (WIDE * PITCH + LANES)   /* a patch's last vector may overhang */
#define OUT_VECTORS VECTORS(COUT)
#define ROW_VECTORS VECTORS(SIZE * CIN) /* a patch is SIZE runs of SIZE * CIN floats */
#define PATCH_VECTORS (SIZE * ROW_VECTORS)
#define REGION_ROW ((SIZE + 1) * CIN)   /* a region holds the four patches of a pooling window */
#define REGION_VECTORS VECTORS((SIZE + 1) * REGION_ROW)
#define PLACED ((SIZE + 1) * REGION_ROW <= 64 && COUT <= 256) /* too small to repay sorting */
#define TILE 14                         /* accumulators that fit sixteen registers */

/* Where the patch of pixel `corner` (0 to 3) of pooling window `cell` starts in the padded image. */
INLINE int patch_start(int cell, int corner) {
    return (2 * (cell / HALF) + corner / 2) * PITCH + (2 * (cell % HALF) + corner % 2) * CIN;
}

INLINE int patch_offset(int vector) {
    return vector / ROW_VECTORS * PITCH + vector % ROW_VECTORS * LANES;
}

INLINE void pad(const float *image, float *padded) {
    memset(padded, 0, PADDED * sizeof(float));
    for (int row = 0; row < SIDE; row++)
        memcpy(padded + (row + PAD) * PITCH + PAD * CIN, image + row * SIDE * CIN,
               SIDE * CIN * sizeof(float));
}

/* `count` (at most 3) vectors of output channels of one pooling window. */
INLINE void window(const float *patch, const vec *weight, const vec *bias, int count,
                   vec *best, mask *winner) {
    vec sum[4][3];
    UNROLL for (int corner = 0; corner < 4; corner++)
        UNROLL for (int v = 0; v < count; v++) sum[corner][v] = bias[v];
    for (int row = 0; row < SIZE; row++, patch += PITCH)
        for (int i = 0; i < SIZE * CIN; i++, weight += OUT_VECTORS)
            UNROLL for (int corner = 0; corner < 4; corner++)
                UNROLL for (int v = 0; v < count; v++)
                    sum[corner][v] += patch[patch_start(0, corner) + i] * weight[v];
    UNROLL for (int v = 0; v < count; v++) {
        vec top = {0};
        mask index = (mask){0} + 4;
        UNROLL for (int corner = 0; corner < 4; corner++) {
            vec value = sum[corner][v];
            mask wins = (value > top) | (value != value); /* as PyTorch: first of ties; NaN spreads */
            top = (vec)(((mask)value & wins) | ((mask)top & ~wins));
            index = (corner & wins) | (index & ~wins);
        }
        best[v] = top;
        winner[v] = index;
    }
}

/* weight: [SIZE][SIZE * CIN][OUT_VECTORS]. winners: the winning corner, or 4 where ReLU is off. */
void forward(int images, const float *x, const vec *weight, const vec *bias, float *y,
             uint8_t *winners) {
#pragma omp parallel for
    for (int64_t n = 0; n < images; n++) {
        float padded[PADDED];
        pad(x + n * SIDE * SIDE * CIN, padded);
        for (int cell = 0; cell < CELLS; cell++) {
            vec best[OUT_VECTORS];
            union { mask vectors[OUT_VECTORS]; int32_t each[OUT_VECTORS * LANES]; } winner;
            UNROLL for (int v = 0; v < OUT_VECTORS; v += 3)
                window(padded + patch_start(cell, 0), weight + v, bias + v, MIN(3, OUT_VECTORS - v),
                       best + v, winner.vectors + v);
            int64_t out = (n * CELLS + cell) * COUT;
            memcpy(y + out, best, COUT * sizeof(float));
            for (int c = 0; c < COUT; c++) winners[out + c] = (uint8_t)winner.each[c];
        }
    }
}

/* target[v] += sum over i of scale[i] * source[start[i]][v], for every vector v of a patch.
 * One of source and target lies in a padded image, the other is a packed patch. */
INLINE void add_patches(int count, const float *scale, const int *start, const float *source,
                        float *target, int source_is_image) {
    UNROLL for (int first = 0; first < PATCH_VECTORS; first += TILE) {
        const int size = MIN(TILE, PATCH_VECTORS - first);
        vec sum[TILE] = {{0}};
        for (int i = 0; i < count; i++)
            UNROLL for (int v = 0; v < size; v++) {
                int offset = source_is_image ? patch_offset(first + v) : (first + v) * LANES;
                sum[v] += scale[i] * *(const vec *)(source + start[i] + offset);
            }
        UNROLL for (int v = 0; v < size; v++)
            *(vec *)(target + (source_is_image ? (first + v) * LANES : patch_offset(first + v))) += sum[v];
    }
}

/* dweight: [slices][COUT][PATCH_VECTORS] and dbias: [slices][COUT], both zeroed. A fixed number of
 * slices makes the order of summation, and so the result, independent of the number of threads. */
void weight_gradient(int images, int slices, const float *x, const float *dy,
                     const uint8_t *winners, float *dweight, float *dbias) {
#pragma omp parallel for
    for (int slice = 0; slice < slices; slice++)
        for (int64_t n = slice; n < images; n += slices) {
            float padded[PADDED], scale[CELLS];
            int start[CELLS], corner_start[5] = {0, CIN, PITCH, PITCH + CIN, 0};
            pad(x + n * SIDE * SIDE * CIN, padded);
            for (int c = 0; c < COUT; c++) {
                int count = 0;
                for (int row = 0; row < HALF; row++)
                    UNROLL for (int column = 0; column < HALF; column++) {
                        int64_t out = (n * CELLS + row * HALF + column) * COUT + c;
                        scale[count] = dy[out];
                        start[count] = 2 * (row * PITCH + column * CIN) + corner_start[winners[out]];
                        count += winners[out] < 4;
                    }
                float total = 0;
#pragma omp simd reduction(+ : total)
                for (int i = 0; i < count; i++) total += scale[i];
                dbias[slice * COUT + c] += total;
                add_patches(count, scale, start, padded,
                            dweight + (slice * COUT + c) * PATCH_VECTORS * LANES, 1);
            }
        }
}

/* Add one pooling window's gradient to the padded image, with the channels sorted by winner. */
INLINE void add_by_corner(const float *weight, const float *dy, const uint8_t *winners,
                          float *region) {
    float scale[5][COUT];
    int start[5][COUT], count[5] = {0};
    for (int c = 0; c < COUT; c++) {
        int corner = winners[c], slot = count[corner]++;
        scale[corner][slot] = dy[c];
        start[corner][slot] = c * PATCH_VECTORS * LANES;
    }
    for (int corner = 0; corner < 4; corner++)
        add_patches(count[corner], scale[corner], start[corner], weight,
                    region + patch_start(0, corner), 0);
}

/* The same without sorting, from each channel's weights as each corner places them in the region. */
INLINE void add_placed(const vec *placed, const float *dy, const uint8_t *winners, float *region) {
    float scale[COUT];
    int start[COUT];
    for (int c = 0; c < COUT; c++) {
        scale[c] = winners[c] < 4 ? dy[c] : 0;
        start[c] = winners[c] < 4 ? (4 * c + winners[c]) * REGION_VECTORS : 0;
    }
    union { vec vectors[REGION_VECTORS]; float each[SIZE + 1][REGION_ROW]; } sum = {0};
    for (int c = 0; c < COUT; c++)
        UNROLL for (int v = 0; v < REGION_VECTORS; v++)
            sum.vectors[v] += scale[c] * placed[start[c] + v];
    UNROLL for (int row = 0; row <= SIZE; row++)
#pragma omp simd
        for (int i = 0; i < REGION_ROW; i++) region[row * PITCH + i] += sum.each[row][i];
}

/* weight: [COUT][PATCH_VECTORS], with zeros where a row's last vector overhangs. */
void input_gradient(int images, const float *weight, const float *dy, const uint8_t *winners,
                    float *dx) {
    _Alignas(64) float placed[PLACED ? 4 * COUT : 1][REGION_VECTORS * LANES] = {0};
    for (int i = 0; PLACED && i < 4 * COUT; i++)
        for (int row = 0; row < SIZE; row++)
            memcpy(placed[i] + (row + i % 4 / 2) * REGION_ROW + i % 2 * CIN,
                   weight + (i / 4 * SIZE + row) * ROW_VECTORS * LANES, SIZE * CIN * sizeof(float));
#pragma omp parallel for
    for (int64_t n = 0; n < images; n++) {
        float padded[PADDED] = {0};
        for (int cell = 0; cell < CELLS; cell++) {
            int64_t out = (n * CELLS + cell) * COUT;
            float *region = padded + patch_start(cell, 0);
            if (PLACED) add_placed((const vec *)placed, dy + out, winners + out, region);
            else add_by_corner(weight, dy + out, winners + out, region);
        }
        for (int row = 0; row < SIDE; row++)
            memcpy(dx + (n * SIDE + row) * SIDE * CIN, padded + (row + PAD) * PITCH + PAD * CIN,
                   SIDE * CIN * sizeof(float));
    }
}

/* The transpose of input_gradient: the convolution without its bias, at the given winners. */
void at_winners(int images, const float *x, const vec *weight, const uint8_t *winners, float *y) {
#pragma omp parallel for
    for (int64_t n = 0; n < images; n++) {
        float padded[PADDED];
        pad(x + n * SIDE * SIDE * CIN, padded);
        for (int cell = 0; cell < CELLS; cell++)
            for (int c = 0; c < COUT; c++) {
                int64_t out = (n * CELLS + cell) * COUT + c;
                const float *patch = padded + patch_start(cell, winners[out] % 4);
                vec sum = {0};
                UNROLL for (int v = 0; v < PATCH_VECTORS; v++)
                    sum += weight[c * PATCH_VECTORS + v] * *(const vec *)(patch + patch_offset(v));
                float total = 0;
                UNROLL for (int lane = 0; lane < LANES; lane++) total += sum[lane];
                y[out] = winners[out] < 4 ? total : 0;
            }
    }
}
