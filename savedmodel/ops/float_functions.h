/* Transcendental functions of one float, without branches or calls, so that a loop over them vectorizes.
 * Each passes NaN on. The error is a few units in the last place, but grows to 5e-6 in erfc's far tail.
 */
#pragma once
#include <math.h>

#include "op_kernels.h"

INLINE float power_of_two(int32_t exponent) {
    uint32_t bits = (uint32_t)(exponent + 127) << 23;
    float result;
    memcpy(&result, &bits, sizeof result);
    return result;
}

/* exp(x) = 2^n * exp(r), with |r| <= ln(2) / 2. */
INLINE float exponential(float x) {
    float bounded = x > -104 ? x : -104;
    bounded = bounded < 89 ? bounded : 89;
    int32_t n = (int32_t)(bounded * 1.44269504f + 256.5f) - 256;
    float r = bounded - n * 0.693359375f + n * 2.12194440e-4f; /* ln(2) in two parts, of which the first is exact */
    float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)))))));
    float result = series * power_of_two(n >> 1) * power_of_two(n - (n >> 1)); /* 2^n alone may be out of range */
    return x == x ? result : x;
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

INLINE float hyperbolic_tangent(float x) {
    float s = x * x;
    float near_zero = x * (1 + s * (-1 / 3.f + s * (2 / 15.f + s * (-17 / 315.f + s * (62 / 2835.f - s * (1382 / 155925.f))))));
    float elsewhere = copysignf(1 - 2 / (exponential(2 * fabsf(x)) + 1), x);
    return fabsf(x) < 0.35f ? near_zero : elsewhere;
}

/* erfc(|x|), with the polynomial that special.py fits. */
INLINE float error_tail(float x) {
    float t = 1 / (fabsf(x) + 3), u = 7.8f * t - 1.6f;
    float high = 0.0518494807f + u * (0.00573751004f + u * (-0.00134341908f + u * (-0.000466895464f + u * 1.28073088e-05f)));
    float fit = 1.31347108f + u * (0.932042897f + u * (0.500926375f + u * (0.197769895f + u * high)));
    return fit * t * exponential(-x * x);
}

INLINE float complementary_error(float x) {
    float tail = error_tail(x);
    return x < 0 ? 2 - tail : tail;
}

INLINE float error_function(float x) {
    float s = x * x; /* near zero, 1 - erfc would cancel */
    float near_zero = 1.12837917f * x * (1 + s * (-1 / 3.f + s * (1 / 10.f + s * (-1 / 42.f + s * (1 / 216.f - s * (1 / 1320.f))))));
    float elsewhere = copysignf(1 - error_tail(x), x);
    return fabsf(x) < 0.5f ? near_zero : elsewhere;
}
