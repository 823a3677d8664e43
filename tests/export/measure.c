/* measure WIDTH HEIGHT STRIDE: RGB on standard input to every block's measurements on standard output. */
#include "node.h"
#include "node.h"

#include <stdio.h>
#include <stdlib.h>

int main(int count, char **words)
{
    if (count == 1) {
        puts(FLCS_SAMPLER_ID);
        for (int i = 0; i < FLCS_ROWS; i++)
            printf("%d\n", flcs_order[i]);
        return 0;
    }
    const int width = atoi(words[1]), height = atoi(words[2]);
    const size_t stride = (size_t)atoi(words[3]), size = stride * (size_t)height;
    uint8_t *rgb = (uint8_t *)malloc(size);
    if (fread(rgb, 1, size, stdin) != size)
        return 1;
    for (int down = 0; down < FLCS_BLOCKS(height); down++)
        for (int across = 0; across < FLCS_BLOCKS(width); across++) {
            int16_t y[FLCS_ROWS];
            flcs_sample_block(rgb, width, height, stride, down, across, y);
            fwrite(y, sizeof y, 1, stdout);
        }
    free(rgb);
    return 0;
}
