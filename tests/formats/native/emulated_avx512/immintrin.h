/* Takes the place of the compiler's header, so that avx512.c runs on a CPU without AVX-512. SIMDe emulates it. */
#pragma once
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>
#include <simde/x86/clmul.h>
#include <simde/x86/f16c.h>
#include <stdlib.h>

#define target(instructions) /* or the compiler would emit AVX-512 of its own accord */

/* What SIMDe 0.7 lacks. The conversions use the CPU's F16C, which differs only in width. */
#undef _mm512_stream_si512
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtps_ph
#undef _mm512_cvtph_ps
#ifndef _MM_FROUND_TO_NEAREST_INT
#define _MM_FROUND_TO_NEAREST_INT 0
#endif

static inline void _mm512_stream_si512(__m512i *out, __m512i vector) {
    if ((uintptr_t)out % 64) abort();
    *out = vector;
}

static inline __m512i _mm512_cvtepu16_epi32(__m256i vector) {
    typedef uint16_t Narrow __attribute__((vector_size(32)));
    typedef uint32_t Wide __attribute__((vector_size(64)));
    return (__m512i)__builtin_convertvector((Narrow)vector, Wide);
}

typedef float EightFloats __attribute__((vector_size(32)));
typedef short EightHalves __attribute__((vector_size(16)));
typedef union {
    __m512 whole;
    EightFloats parts[2];
} Floats;
typedef union {
    __m256i whole;
    EightHalves parts[2];
} Float16s;

#define CONVERT_PART(vector, n, rounding) __builtin_ia32_vcvtps2ph256((Floats){vector}.parts[n], rounding)
#define _mm512_cvtps_ph(vector, rounding) \
    (Float16s){.parts = {CONVERT_PART(vector, 0, rounding), CONVERT_PART(vector, 1, rounding)}}.whole

static inline __m512 _mm512_cvtph_ps(__m256i vector) {
    Float16s halves = {vector};
    return (Floats){
        .parts = {__builtin_ia32_vcvtph2ps256(halves.parts[0]), __builtin_ia32_vcvtph2ps256(halves.parts[1])}}
        .whole;
}
