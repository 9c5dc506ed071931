//! Small loops that are compiled for each instruction set. Nothing here decides what an op means,
//! and the order of a sum depends only on its length and the CPU.

use pulp::{Arch, Simd, WithSimd};

/// Runs loops that the compiler can vectorise. `work` and all that it calls must be inlined.
#[inline(always)]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    Arch::new().dispatch(work)
}

/// `a · b`, for a length that is a multiple of 16.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    struct Dot<'a>(&'a [f32], &'a [f32]);

    impl WithSimd for Dot<'_> {
        type Output = f32;

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) -> f32 {
            let mut sum = simd.splat_f32s(0.0);
            for (a, b) in S::as_simd_f32s(self.0).0.iter().zip(S::as_simd_f32s(self.1).0) {
                sum = simd.mul_add_e_f32s(*a, *b, sum);
            }
            simd.reduce_sum_f32s(sum)
        }
    }

    debug_assert!(a.len() == b.len() && a.len().is_multiple_of(16));
    Arch::new().dispatch(Dot(a, b))
}

/// `sum += factor · values`.
pub fn add_scaled(sum: &mut [f32], factor: f32, values: &[f32]) {
    vectorized(
        #[inline(always)]
        || sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value),
    );
}

/// `e^x` without a branch or a call, within two ulps. It is 0 below -87 and `e^88` above 88.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    /// Adding this rounds a value to a whole number, which is then in the low bits of the mantissa.
    const ROUNDER: f32 = (3 << 22) as f32;
    /// `ln 2` in two parts, the first so short that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    let clamped = x.clamp(-87.0, 88.0);
    let shifted = clamped * std::f32::consts::LOG2_E + ROUNDER;
    let power = shifted - ROUNDER;
    let rest = clamped - power * LN_2[0] - power * LN_2[1];
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series * rest + 1.0 / factorial;
    }
    let value = series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { value }
}

/// `Σ e^(logit - top)`.
pub fn sum_exp(logits: &[f32], top: f32) -> f64 {
    vectorized(
        #[inline(always)]
        || {
            let mut totals = [0.0; 64];
            for logits in logits.chunks(totals.len()) {
                for (total, logit) in totals.iter_mut().zip(logits) {
                    *total += f64::from(exp(logit - top));
                }
            }
            totals.iter().sum()
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_within_two_steps_and_keeps_nan() {
        for x in (-87_000..=88_000).map(|thousandths| thousandths as f32 / 1000.0) {
            let error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() <= 2.0 * f64::from(f32::EPSILON), "{x}: {error}");
        }
        assert_eq!([f32::NEG_INFINITY, -88.0, 0.0].map(exp), [0.0, 0.0, 1.0]);
        assert!(exp(f32::NAN).is_nan() && exp(f32::MAX).is_finite());
    }
}
