/* Runs kernels.h without Python, for a CPU that is emulated. See builds.py for the other end.
 *
 * A request is a line of numbers and then the input. A reply is a line of two numbers and then the output.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "dispatch.h"

int main(void) {
    printf("%s\n", kernels_in_use());
    fflush(stdout);
    char function[32];
    int kind;
    uint32_t sum;
    size_t in_skew, in_size, out_skew, out_size;
    while (scanf("%31s %d %u %zu %zu %zu %zu", function, &kind, &sum, &in_skew, &in_size, &out_skew, &out_size) == 7) {
        void *in_room, *out_room;
        if (posix_memalign(&in_room, 64, in_skew + in_size) || posix_memalign(&out_room, 64, out_skew + out_size))
            return 1;
        char *in = (char *)in_room + in_skew, *out = (char *)out_room + out_skew;
        if (getchar() != '\n' || fread(in, 1, in_size, stdin) != in_size) return 1;
        uint64_t first = 0, second = 0;
        if (!strcmp(function, "update")) first = checksum_update(kind, sum, in, in_size);
        if (!strcmp(function, "copy")) first = checksum_copy(kind, sum, out, in, in_size);
        if (!strcmp(function, "cast")) first = cast_elements(kind, out, in, in_size / cast_source_size(kind));
        if (!strcmp(function, "count")) count_non_finite(kind, in, in_size / float_size(kind), &first, &second);
        printf("%llu %llu\n", (unsigned long long)first, (unsigned long long)second);
        fwrite(out, 1, out_size, stdout);
        fflush(stdout);
        free(in_room);
        free(out_room);
    }
    return 0;
}
