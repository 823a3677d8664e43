/* flcs sampler $id: y = Phi x, one 16x16 block at a time.
 *
 * C99, 32-bit integers only, no heap and no library calls. It samples and does not pack: prediction,
 * quantisation, entropy coding and the packet format are not here. Written by flcs-export.
 */
#ifndef FLCS_NODE_H
#define FLCS_NODE_H

#include <stddef.h>
#include <stdint.h>

#define FLCS_SAMPLER_ID "$id"
#define FLCS_ROWS $rows /* measurements of a block */
#define FLCS_BLOCK $block
#define FLCS_WINDOW $window /* the side of the square of pixels that a block reads */
#define FLCS_OVERLAP ((FLCS_WINDOW - FLCS_BLOCK) / 2)
#define FLCS_BLOCKS(pixels) (((pixels) + FLCS_BLOCK - 1) / FLCS_BLOCK)

/* Phi is separable. These are its factors, each times 1024. */
static const int16_t flcs_colour[3][3] = $colour;
static const int16_t flcs_luma[FLCS_BLOCK][FLCS_WINDOW] = $luma;
static const int16_t flcs_chroma[FLCS_BLOCK / 2][FLCS_WINDOW / 2] = $chroma;

/* The row of y that takes each frequency: luma, then both chromas, each by frequency down and then across. */
static const uint16_t flcs_row_of[FLCS_ROWS] = $row_of;

/* The rows of y, most useful first. For a lower rate, keep the first few. */
static const uint16_t flcs_order[FLCS_ROWS] = $order;

/* The line or column of the frame at `place` (0 to FLCS_WINDOW - 1) in a block's window. `size` is the
 * frame's height or width. Its last pixel is repeated to fill a block, and the border is a mirror. */
static inline int flcs_source(int block, int place, int size)
{
    int at = block * FLCS_BLOCK - FLCS_OVERLAP + place, end = FLCS_BLOCKS(size) * FLCS_BLOCK;
    if (at < 0)
        at = -1 - at;
    if (at >= end)
        at = end - 1 - (at - end);
    return at < size ? at : size - 1;
}

static inline int32_t flcs_divide(int32_t value, int32_t by)
{
    return (value + (value < 0 ? -by : by) / 2) / by;
}

/* One block's measurements, from the lines of its window alone: lines[i] is line
 * flcs_source(down, i, height) of the frame, as `width` pixels of 8-bit R, G, B. */
static inline void flcs_sample_lines(const uint8_t *const lines[FLCS_WINDOW], int width, int across,
                                     int16_t y[FLCS_ROWS])
{
    /* Samples are held times 256. Phi's rows have unit length, which keeps every sum under 1.5e9. */
    int32_t line[FLCS_WINDOW], half[FLCS_WINDOW][FLCS_BLOCK];
    const uint16_t *row = flcs_row_of;
    for (int plane = 0; plane < 3; plane++) {
        const int step = plane ? 2 : 1, side = FLCS_BLOCK / step, window = FLCS_WINDOW / step;
        for (int i = 0; i < window; i++) {
            for (int j = 0; j < window; j++) {
                int32_t sum = 0;
                for (int k = 0; k < step * step; k++) {
                    const size_t column = (size_t)flcs_source(across, j * step + k % 2, width);
                    const uint8_t *pixel = lines[i * step + k / 2] + 3 * column;
                    for (int c = 0; c < 3; c++)
                        sum += (int32_t)flcs_colour[plane][c] * (pixel[c] - 128);
                }
                line[j] = plane ? flcs_divide(sum, 8) : flcs_divide(sum, 4);
            }
            for (int v = 0; v < side; v++) {
                const int16_t *basis = plane ? flcs_chroma[v] : flcs_luma[v];
                int32_t sum = 0;
                for (int j = 0; j < window; j++)
                    sum += basis[j] * line[j];
                half[i][v] = flcs_divide(sum, 1024);
            }
        }
        for (int u = 0; u < side; u++) {
            const int16_t *basis = plane ? flcs_chroma[u] : flcs_luma[u];
            for (int v = 0; v < side; v++) {
                int32_t sum = 0;
                for (int i = 0; i < window; i++)
                    sum += basis[i] * half[i][v];
                y[*row++] = (int16_t)flcs_divide(sum, INT32_C(1024) * 256);
            }
        }
    }
}

/* The same from a whole frame, whose lines start `stride` bytes apart.
 * 0 <= down < FLCS_BLOCKS(height), and 0 <= across < FLCS_BLOCKS(width). */
static inline void flcs_sample_block(const uint8_t *rgb, int width, int height, size_t stride, int down,
                                     int across, int16_t y[FLCS_ROWS])
{
    const uint8_t *lines[FLCS_WINDOW];
    for (int i = 0; i < FLCS_WINDOW; i++)
        lines[i] = rgb + stride * (size_t)flcs_source(down, i, height);
    flcs_sample_lines(lines, width, across, y);
}

#endif
