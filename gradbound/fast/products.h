/* For winograd.c: the matrix products at one point, and how their weights are laid out. */

/* c (+)= a b for `rows` x `width` vectors, at most twelve, which stay in registers. */
INLINE void product(int rows, int width, int depth, const float *a, int a_row, int a_step,
                    const vec *b, int b_row, vec *c, int c_row, int add) {
    vec sum[12];
    UNROLL for (int i = 0; i < rows * width; i++) sum[i] = (vec){0};
    _Pragma("GCC unroll 4") for (int k = 0; k < depth; k++, a += a_step, b += b_row) {
        vec line[3];
        UNROLL for (int v = 0; v < width; v++) line[v] = b[v];
        UNROLL for (int r = 0; r < rows; r++) {
            float factor = a[r * a_row];
            UNROLL for (int v = 0; v < width; v++) sum[r * width + v] += factor * line[v];
            __asm__ volatile("" ::: "memory"); /* or GCC loads ahead, and runs out of registers */
        }
    }
    UNROLL for (int i = 0; i < rows * width; i++) {
        vec *target = c + i / width * c_row + i % width;
        if (add) sum[i] += *target;
        *target = sum[i];
    }
}

/* A matrix of weights is stored in panels of two vectors' width. The last takes an odd one. */
#define LAST_PANEL(vectors) ((vectors) == 1 ? 1 : 2 + (vectors) % 2)
#define EACH_PANEL(vectors, statement)                                       \
    do {                                                                     \
        int first = 0;                                                       \
        for (const int width = 2; first < (vectors) - LAST_PANEL(vectors); first += 2) statement; \
        const int width = LAST_PANEL(vectors);                               \
        statement;                                                           \
    } while (0)

/* to = from weights, at one point. Rows past `tiles` are computed from stale values and unused. */
INLINE void multiply(int tiles, int depth, int vectors, const vec *from, int from_row,
                     const vec *weights, vec *to, int to_row) {
    EACH_PANEL(vectors, ROLLED for (int t = 0; t < tiles; t += 12 / width)
        product(12 / width, width, depth, (const float *)(from + t * from_row), from_row * LANES, 1,
                weights + first * depth, width, to + t * to_row + first, to_row, 0));
}

/* One panel of dweights += inputs' doutputs. */
INLINE void add_panel(int tiles, int width, const float *inputs, const vec *doutputs, vec *dweights,
                      int add) {
    const int rows = 12 / width, whole = CIN / rows * rows;
    ROLLED for (int k = 0; k < whole; k += rows)
        product(rows, width, tiles, inputs + k, 1, IN_ROW * LANES, doutputs, OUT_ROW,
                dweights + k * width, width, add);
    if (whole < CIN)
        product(CIN - whole, width, tiles, inputs + whole, 1, IN_ROW * LANES, doutputs, OUT_ROW,
                dweights + whole * width, width, add);
}

/* Where vector v of row k lies among the panels. */
INLINE int in_panels(int depth, int vectors, int k, int v) {
    int last = vectors - LAST_PANEL(vectors), first = MIN(v / 2 * 2, last);
    return first * depth + k * (first == last ? LAST_PANEL(vectors) : 2) + v - first;
}
