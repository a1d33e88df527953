/* For winograd.c: tiles of the output on their way out, pooled or with their moments taken, and
 * their gradients on the way back in. */

/* The index in the output of pixel (row, column) of a tile, or -1 beyond the image's edge. */
INLINE int64_t output_pixel(int64_t tile, int row, int column) {
    row += tile % TILES / ACROSS * OUT_TILE, column += tile % ACROSS * OUT_TILE;
    if (OUT_SIDE % OUT_TILE && MAX(row, column) >= OUT_SIDE) return -1;
    return (tile / TILES * OUT_SIDE + row) * OUT_SIDE + column;
}

/* Copies vector v of a pixel, of which the last may be short. */
INLINE void copy_channels(void *to, const void *from, int v) {
    if (COUT % LANES && v == OUT - 1) memcpy(to, from, COUT % LANES * sizeof(float));
    else memcpy(to, from, sizeof(vec));
}

INLINE int corner_of(int row, int column, int corner) {
    return (2 * row + corner / 2) * TILE + 2 * column + corner % 2;
}

/* Adds to the sums of the values and their squares, given those of the values less `centre`. */
INLINE void add_sums(doubles *sums, double count, vec centre, vec first, vec second) {
    doubles c = __builtin_convertvector(centre, doubles), sum = __builtin_convertvector(first, doubles);
    sums[0] += sum + count * c;
    sums[OUT] += __builtin_convertvector(second, doubles) + c * (2 * sum + count * c);
}

static void write_tile(int64_t tile, const vec *outputs, const vec *bias, float *y, bytes *winners,
                       doubles *sums) {
    ROLLED for (int v = 0; v < OUT; v++) {
        vec patch[TILE * TILE], first = {0}, second = {0};
        int count = 0;
        from_points(*A, TILE, outputs + v, OUT_POINT, patch, TILE, 1, 0);
        UNROLL for (int i = 0; i < OUT_TILE * OUT_TILE; i++) {
            int64_t pixel = output_pixel(tile, i / OUT_TILE, i % OUT_TILE);
            if (OUT_SIDE % OUT_TILE && pixel < 0) continue;
#if POOL
            vec value = {0};
            mask winner = (mask){0} + 4; /* the winning corner, or 4 where ReLU is off */
            UNROLL for (int corner = 0; corner < 4; corner++) {
                vec rival = patch[corner_of(i / OUT_TILE, i % OUT_TILE, corner)] + bias[v];
                mask wins = (rival > value) | (rival != rival); /* first of ties; NaN spreads */
                value = (vec)(((mask)rival & wins) | ((mask)value & ~wins));
                winner = (corner & wins) | (winner & ~wins);
            }
            winners[pixel * OUT + v] = __builtin_convertvector(__builtin_convertvector(winner, shorts), bytes);
#else
            /* Centred on one of its values, a tile's variance does not drown in a large mean. */
            vec value = patch[i] + bias[v], centred = patch[i] - patch[0];
            count++, first += centred, second += centred * centred;
#endif
            copy_channels(y + pixel * COUT + v * LANES, &value, v);
        }
        if (!POOL && sums) add_sums(sums + v, count, patch[0] + bias[v], first, second);
    }
}

/* The gradient by the output. That by its moments adds offset + slope (y - mean), if y is given. */
typedef struct {
    const float *dy, *y;
    int64_t floats;
    vec mean[OUT], offset[OUT], slope[OUT];
} Output;

/* Short vectors are read whole, which is faster, except at the tensor's end. */
INLINE vec load(const float *tensor, int64_t at, int64_t floats) {
    vec value = {0};
    if (COUT % LANES == 0 || floats - at >= LANES) return *(const vec *)(tensor + at);
    EACH(c, floats - at) value[c] = tensor[at + c];
    return value;
}

INLINE void read_tile(int64_t tile, const Output *out, int has_y, const bytes *winners, vec *doutputs,
                      vec *dbias) {
    ROLLED for (int v = 0; v < OUT; v++) {
        vec patch[TILE * TILE], total = {0};
        UNROLL for (int i = 0; i < OUT_TILE * OUT_TILE; i++) {
            int64_t pixel = output_pixel(tile, i / OUT_TILE, i % OUT_TILE), at = pixel * COUT + v * LANES;
            int inside = OUT_SIDE % OUT_TILE == 0 || pixel >= 0;
            vec value = inside ? load(out->dy, at, out->floats) : (vec){0};
            if (has_y && inside)
                value += out->offset[v] + out->slope[v] * (load(out->y, at, out->floats) - out->mean[v]);
#if POOL
            bytes packed = inside ? winners[pixel * OUT + v] : (bytes){0};
            mask winner = __builtin_convertvector(__builtin_convertvector(packed, shorts), mask);
            UNROLL for (int corner = 0; corner < 4; corner++)
                patch[corner_of(i / OUT_TILE, i % OUT_TILE, corner)] = (vec)((mask)value & (winner == corner));
            total += (vec)((mask)value & (winner < 4));
#else
            total += patch[i] = value;
#endif
        }
        dbias[v] += total;
        to_points(*A, TILE, patch, TILE, 1, doutputs + v, OUT_POINT);
    }
}
