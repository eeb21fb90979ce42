/* `add_group` on vectors, for fields of up to 32 bits. coding.c includes this once for each width, and defines:
 *
 *   LANES, TARGET, WIDE(name)   how many lanes, the instructions, and a name for this width
 *   WIDE(Lanes)                 a vector of 32-bit lanes, at any alignment
 *   WIDE(pick)(lanes, which)    the lanes with these numbers, modulo LANES
 *   WIDE(running_sums)(lanes)
 *   WIDE(set_bits)(mask)        the numbers of the set bits among LANES, and then anything
 */
#define Lanes WIDE(Lanes)

TARGET INLINE const uint8_t *WIDE(add_lanes)(Target target, Group group, int size) {
    enum { BATCH = 1024, SPARE = 64, LAG = 32 };
    uint32_t bits[BATCH + SPARE], positions[BATCH], steps[BATCH];
    uint32_t found = 0, width = (uint32_t)(group.low_bits + group.step_bits);
    uint32_t low_mask = (uint32_t)ones(group.low_bits), step_mask = (uint32_t)ones(group.step_bits);
    Lanes zeros = {0}, starts = WIDE(set_bits)(ones(LANES)) * width, first_bit = zeros;
    Lanes origin = zeros + (low_mask - target.skipped);
    for (const uint8_t *unary = group.unary;; found -= BATCH, memcpy(bits, bits + BATCH, SPARE * sizeof *bits)) {
        size_t count = Py_MIN(group.count, BATCH), done = 0;
        while (found < count) {
            if (unary >= group.end) return NULL;
            for (int i = 0; i < SPARE; i += LANES, unary += LANES / 8, first_bit += LANES) {
                uint32_t mask = load_element(unary, LANES / 8);
                *(Lanes *)(bits + found) = WIDE(set_bits)(mask) + first_bit;
                found += (uint32_t)__builtin_popcount(mask);
            }
        }
        for (size_t at = 0; at < count; at += LANES, group.fields += width * LANES / 8) {
            Lanes words = *(const Lanes *)group.fields;
            Lanes fields = WIDE(pick)(words, starts / 32) >> starts % 32 |
                           WIDE(pick)(words, starts / 32 + 1) << 1 << (31 - starts % 32);
            Lanes step = fields & step_mask, taken = WIDE(running_sums)(~(fields >> group.step_bits) & low_mask);
            *(Lanes *)(steps + at) = step - (step_mask & ((step >> (group.step_bits - 1)) - 1));
            *(Lanes *)(positions + at) = origin - taken + (*(Lanes *)(bits + at) << group.low_bits);
            origin -= WIDE(pick)(taken, zeros + (LANES - 1));
            if (at < LAG) continue;
            /* Earlier elements wait for memory while these are decoded. */
            for (int i = 0; i < LANES; i++, done++) add_step(target, positions[done], steps[done], size);
        }
        for (; done < count; done++) add_step(target, positions[done], steps[done], size);
        if (!(group.count -= (uint32_t)count)) return group.unary + bits[count - 1] / 8 + 1;
    }
}

TARGET static const uint8_t *WIDE(add_group)(Target target, Group group, int size) {
    return BY_SIZE(WIDE(add_lanes), target, group);
}

#undef Lanes
#undef LANES
#undef TARGET
#undef WIDE
