/* BatchNorm, an optional residual and an optional ReLU as one float32 operation, channels last.
 *
 * A tensor is `rows` rows of `width` floats, and `width` is a multiple of `channels`: rows of
 * several pixels keep the vectors full in a narrow layer. Sums are taken in double.
 */
#include <math.h>
#include <stdint.h>

#define EACH(index, count) for (int64_t index = 0; index < (count); index++)
#define PARALLEL _Pragma("omp parallel for")
#define RUN 8 /* rows summed in float before the sum goes to double */

/* The gradient before ReLU. `y` is null if there is none. */
static inline float passed(float dy, const float *y, int64_t i) { return y && y[i] <= 0 ? 0 : dy; }

/* For each channel, the sums of g and of g (x - centre). Without dy, g is x - centre. */
static inline __attribute__((always_inline)) void
sum_slice(int64_t start, int64_t end, int width, const float *restrict x,
          const float *restrict centre, const float *restrict dy, const float *restrict y,
          double *restrict sums) {
    float first[width], second[width];
    EACH(c, 2 * width) sums[c] = 0;
    for (; start < end; start += RUN) {
        EACH(c, width) first[c] = second[c] = 0;
        for (int64_t row = start; row < start + RUN && row < end; row++)
            EACH(c, width) {
                int64_t i = row * width + c;
                float centred = x[i] - centre[c], g = dy ? passed(dy[i], y, i) : centred;
                first[c] += g, second[c] += g * centred;
            }
        EACH(c, width) sums[c] += first[c], sums[width + c] += second[c];
    }
}

/* Leaves the means of g and of g (x - centre) in `first` and `second`. */
static void means(int rows, int width, int channels, int slices, const float *x,
                  const float *centre, const float *dy, const float *y, double *sums, double *first,
                  double *second) {
    PARALLEL EACH(slice, slices) {
        int64_t start = rows * slice / slices, end = rows * (slice + 1) / slices;
        double *own = sums + slice * 2 * width;
        if (!dy) sum_slice(start, end, width, x, centre, 0, 0, own);
        else if (!y) sum_slice(start, end, width, x, centre, dy, 0, own);
        else sum_slice(start, end, width, x, centre, dy, y, own);
    }
    double share = (double)channels / rows / width;
    EACH(c, channels) first[c] = second[c] = 0;
    EACH(slice, slices) for (int pixel = 0; pixel < width; pixel += channels) EACH(c, channels) {
        first[c] += share * sums[slice * 2 * width + pixel + c];
        second[c] += share * sums[(slice * 2 + 1) * width + pixel + c];
    }
}

static void repeat(float *values, int channels, int width) {
    for (int c = channels; c < width; c++) values[c] = values[c - channels];
}

/* The batch's mean and biased variance, which also update the running ones. */
void statistics(int rows, int width, int channels, int slices, const float *x, double *sums,
                float *mean, float *variance, double momentum, float *running_mean,
                float *running_variance) {
    double first[channels], second[channels], count = (double)rows * width / channels;
    float centre[width];
    /* Centred on one of its values, a channel's variance does not drown in a large mean. */
    EACH(c, channels) centre[c] = x[rows / 2 * (int64_t)width + c];
    repeat(centre, channels, width);
    means(rows, width, channels, slices, x, centre, 0, 0, sums, first, second);
    EACH(c, channels) {
        double spread = second[c] - first[c] * first[c];
        mean[c] = centre[c] + first[c], variance[c] = spread < 0 ? 0 : spread;
        running_mean[c] += momentum * (mean[c] - running_mean[c]);
        running_variance[c] += momentum * (variance[c] * count / (count - 1) - running_variance[c]);
    }
}

void forward(int rows, int width, int channels, int relu, double eps, const float *restrict x,
             const float *restrict residual, const float *mean, const float *variance,
             const float *weight, const float *bias, float *restrict y) {
    float centre[width], scale[width], shift[width], floor = relu ? 0 : -INFINITY;
    EACH(c, channels)
        centre[c] = mean[c], scale[c] = weight[c] / sqrt(variance[c] + eps), shift[c] = bias[c];
    repeat(centre, channels, width), repeat(scale, channels, width), repeat(shift, channels, width);
    PARALLEL EACH(row, rows)
#pragma omp simd
        EACH(c, width) {
            int64_t i = row * width + c;
            float value = (x[i] - centre[c]) * scale[c] + shift[c];
            if (residual) value += residual[i];
            y[i] = value < floor ? floor : value;
        }
}

/* For a forward pass that used the batch's own statistics. */
void backward(int rows, int width, int channels, int slices, double eps, const float *restrict x,
              const float *restrict y, const float *restrict dy, const float *mean,
              const float *variance, const float *weight, double *sums, float *restrict dx,
              float *restrict dresidual, float *dweight, float *dbias) {
    double first[channels], second[channels], count = (double)rows * width / channels;
    float centre[width], scale[width], offset[width], slope[width];
    EACH(c, channels) centre[c] = mean[c];
    repeat(centre, channels, width);
    means(rows, width, channels, slices, x, centre, dy, y, sums, first, second);
    EACH(c, channels) {
        double inverse = 1 / sqrt(variance[c] + eps);
        dbias[c] = count * first[c], dweight[c] = count * second[c] * inverse;
        scale[c] = weight[c] * inverse, offset[c] = first[c], slope[c] = second[c] * inverse * inverse;
    }
    repeat(scale, channels, width), repeat(offset, channels, width), repeat(slope, channels, width);
    PARALLEL EACH(row, rows)
#pragma omp simd
        EACH(c, width) {
            int64_t i = row * width + c;
            float g = passed(dy[i], y, i);
            if (dresidual) dresidual[i] = g;
            dx[i] = scale[c] * (g - offset[c] - (x[i] - centre[c]) * slope[c]);
        }
}
