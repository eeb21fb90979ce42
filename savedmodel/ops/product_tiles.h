/* The inner loops of products.c, which includes this file once for each instruction set.
 * It defines TARGET, NAMED(name), LANES (floats in a vector) and ROWS (of a tile). A tile is two vectors wide.
 */
#define WIDTH (2 * LANES)
#define Vector NAMED(Vector)
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

/* Copies the block's part of `b` into panels that are one tile wide, and fills up the last with zeros. */
TARGET static void NAMED(pack)(const Block *block, float *panels) {
    for (int k = 0; k < block->depth; k++) {
        const float *from = block->b + k * block->b_row_step;
        for (int column = 0; column <= BLOCK_COLUMNS; column += 16) __builtin_prefetch(from + 8 * block->b_row_step + column);
        for (int column = 0; column < block->columns; column += WIDTH) {
            float *to = panels + column * BLOCK_DEPTH + k * WIDTH;
            if (block->b_column_step == 1 && column + WIDTH <= block->columns) {
                for (int half = 0; half < 2; half++) ((Vector *)to)[half] = ((const Vector *)(from + column))[half];
            } else {
                for (int n = 0; n < WIDTH; n++) to[n] = column + n < block->columns ? from[(column + n) * block->b_column_step] : 0;
            }
        }
    }
}

/* One tile of the output, whose sums stay in registers. Its rows lie `step` floats apart. */
TARGET __attribute__((noinline)) static void NAMED(multiply_tile)(const Block *block, const float *const *rows, const float *panel, Py_ssize_t panel_step, float *out, Py_ssize_t step) {
    Vector sums[ROWS][2] = {0};
    bool adds = block->adds;
    for (int n = 0; n < ROWS; n++) __builtin_prefetch(out + n * step + WIDTH - 1, 1);
    for (const Py_ssize_t *at = block->offsets, *end = at + block->depth; at < end; panel += panel_step) {
        Py_ssize_t offset = *at++;
        Vector left = ((const Vector *)panel)[0], right = ((const Vector *)panel)[1];
        _Pragma("GCC unroll 8") for (int n = 0; n < ROWS; n++) {
            float factor = rows[n][offset];
            Vector first = sums[n][0] + factor * left, second = sums[n][1] + factor * right;
            __asm__ volatile("" : "+v"(first), "+v"(second)); /* or GCC loads all the factors first, and runs out of registers */
            sums[n][0] = first, sums[n][1] = second;
        }
    }
    _Pragma("GCC unroll 8") for (int n = 0; n < ROWS; n++) {
        Vector *to = (Vector *)(out + n * step);
        for (int half = 0; half < 2; half++) {
            if (adds) sums[n][half] += to[half];
            to[half] = sums[n][half];
        }
    }
}

TARGET static void NAMED(multiply_block)(const Block *block) {
    _Alignas(64) float panels[BLOCK_DEPTH * BLOCK_COLUMNS], edge[ROWS][WIDTH] = {0};
    bool packs = block->packs || block->columns % WIDTH;
    if (packs) NAMED(pack)(block, panels);
    for (int row = 0; row < block->row_count; row += ROWS) {
        for (int column = 0; column < block->columns; column += WIDTH) {
            int height = Py_MIN(ROWS, block->row_count - row), width = Py_MIN(WIDTH, block->columns - column);
            float *out = block->out + row * block->out_step + column;
            bool is_whole = height == ROWS && width == WIDTH; /* or else it goes through `edge` */
            for (int n = 0; !is_whole && block->adds && n < height; n++) memcpy(edge[n], out + n * block->out_step, width * sizeof *out);
            NAMED(multiply_tile)(block, block->rows + row, packs ? panels + column * BLOCK_DEPTH : block->b + column, packs ? WIDTH : block->b_row_step,
                                 is_whole ? out : *edge, is_whole ? block->out_step : WIDTH);
            for (int n = 0; !is_whole && n < height; n++) memcpy(out + n * block->out_step, edge[n], width * sizeof *out);
        }
    }
}

#undef WIDTH
#undef Vector
#undef TARGET
#undef NAMED
#undef LANES
#undef ROWS
