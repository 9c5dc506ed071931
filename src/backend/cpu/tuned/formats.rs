//! Widening each format of weights, a vector of words at a time. Plain loops over the lanes would
//! be shorter, but the compiler does not vectorise them dependably.

use pulp::Simd;

use super::kernel::{LINE, Line};
use crate::ops::number::e8m0;
use crate::ops::{FP8_BLOCK, WeightFormat};

/// Rewrites a band's values and scales from the checkpoint's codes to those that are read here.
pub fn recode(format: WeightFormat, values: &mut [u8], scales: &mut [u8]) {
    match format {
        // The loop would read NaN as 480. A damaged weight must still spoil the result.
        WeightFormat::Fp8 if values.iter().fold(false, |any, code| any | (code & 0x7f == 0x7f)) => {
            scales.fill(0xff);
        }
        WeightFormat::Mxfp4 => {
            let recoded = |code: u8| match code & 7 {
                0 => Mxfp4::ZERO,
                1 => code & 8,
                _ => code,
            };
            values
                .iter_mut()
                .for_each(|pair| *pair = recoded(*pair >> 4) << 4 | recoded(*pair & 15));
        }
        _ => {}
    }
}

/// Moves bit `from` of each word to `to`, and keeps the bits of `mask`.
#[inline(always)]
fn moved<S: Simd>(simd: S, words: S::u32s, from: usize, to: usize, mask: u32) -> S::u32s {
    let distance = simd.splat_u32s(from.abs_diff(to) as u32);
    let shifted = match from < to {
        true => simd.wrapping_dyn_shl_u32s(words, distance),
        false => simd.wrapping_dyn_shr_u32s(words, distance),
    };
    simd.and_u32s(shifted, simd.splat_u32s(mask))
}

#[inline(always)]
fn has_field<S: Simd>(simd: S, values: S::f32s, mask: u32, field: u32) -> S::m32s {
    let bits = simd.and_u32s(simd.transmute_u32s_f32s(values), simd.splat_u32s(mask));
    simd.equal_u32s(bits, simd.splat_u32s(field))
}

/// Reads a column's codes as if all were normal, with an exponent bias of `2^EXPONENT - 1`.
#[inline(always)]
fn as_normal<S: Simd, const EXPONENT: usize, const MANTISSA: usize>(
    simd: S,
    words: S::u32s,
    column: usize,
) -> S::f32s {
    let bits = 1 + EXPONENT + MANTISSA;
    let top = moved(simd, words, (column + 1) * bits - 1, 31, u32::MAX);
    let mask = ((1 << (bits - 1)) - 1) << (23 - MANTISSA);
    let fields = moved(simd, top, 31, 23 + EXPONENT, mask);
    let biased = simd.or_u32s(fields, simd.splat_u32s((128 - (1 << EXPONENT)) << 23));
    simd.transmute_f32s_u32s(simd.or_u32s(biased, simd.and_u32s(top, simd.splat_u32s(1 << 31))))
}

/// The same, but right for subnormal codes too, which have no leading bit.
#[inline(always)]
fn minifloat<S: Simd, const EXPONENT: usize, const MANTISSA: usize>(
    simd: S,
    words: S::u32s,
    column: usize,
) -> S::f32s {
    let normal = as_normal::<S, EXPONENT, MANTISSA>(simd, words, column);
    let leading = simd.and_u32s(simd.transmute_u32s_f32s(normal), simd.splat_u32s(0xff80_0000));
    let rest = simd.sub_f32s(normal, simd.transmute_f32s_u32s(leading));
    let subnormal = has_field(simd, normal, ((1 << EXPONENT) - 1) << 23, 0);
    simd.select_f32s(subnormal, simd.add_f32s(rest, rest), normal)
}

/// A [`WeightFormat`], as a type for which the loop is compiled.
pub trait Format {
    /// The weights in a word.
    const COLUMNS: usize;

    /// One column's weights, before either kind of scale.
    fn widen<S: Simd>(simd: S, words: S::u32s, column: usize) -> S::f32s;

    /// What multiplies a whole band's sums over the [`FP8_BLOCK`] columns that hold a block.
    #[inline(always)]
    fn sum_scale(_scales: &[u8], _block: usize) -> f32 {
        1.0
    }

    /// What multiplies each row's weights in a block.
    #[inline(always)]
    fn row_scales(_scales: &[u8], _block: usize) -> Line {
        [1.0; LINE]
    }
}

pub struct F32;
pub struct F16;
pub struct Bf16;
pub struct Fp8;
pub struct Mxfp4;

impl Format for F32 {
    const COLUMNS: usize = 1;

    #[inline(always)]
    fn widen<S: Simd>(simd: S, words: S::u32s, _: usize) -> S::f32s {
        simd.transmute_f32s_u32s(words)
    }
}

impl Format for F16 {
    const COLUMNS: usize = 2;

    /// An infinite weight reads as NaN: either spoils the result.
    #[inline(always)]
    fn widen<S: Simd>(simd: S, words: S::u32s, column: usize) -> S::f32s {
        let finite = minifloat::<S, 5, 10>(simd, words, column);
        let topmost =
            has_field(simd, as_normal::<S, 5, 10>(simd, words, column), 31 << 23, 31 << 23);
        simd.select_f32s(topmost, simd.splat_f32s(f32::NAN), finite)
    }

    #[inline(always)]
    fn sum_scale(_: &[u8], _: usize) -> f32 {
        65536.0
    }
}

impl Format for Bf16 {
    const COLUMNS: usize = 2;

    #[inline(always)]
    fn widen<S: Simd>(simd: S, words: S::u32s, column: usize) -> S::f32s {
        simd.transmute_f32s_u32s(moved(simd, words, 16 * column, 16, 0xffff_0000))
    }
}

impl Format for Fp8 {
    const COLUMNS: usize = 4;

    #[inline(always)]
    fn widen<S: Simd>(simd: S, words: S::u32s, column: usize) -> S::f32s {
        minifloat::<S, 4, 3>(simd, words, column)
    }

    #[inline(always)]
    fn sum_scale(scales: &[u8], block: usize) -> f32 {
        256.0 * e8m0(scales[block * LINE / FP8_BLOCK as usize * 4])
    }
}

impl Mxfp4 {
    /// Once recoded, all codes are normal: 0 is a half, and what would be 0.75 stands for zero.
    const ZERO: u8 = 1;
}

impl Format for Mxfp4 {
    const COLUMNS: usize = 8;

    #[inline(always)]
    fn widen<S: Simd>(simd: S, words: S::u32s, column: usize) -> S::f32s {
        let normal = as_normal::<S, 2, 1>(simd, words, column);
        let zero = has_field(simd, normal, u32::MAX, 124 << 23 | u32::from(Self::ZERO) << 22);
        simd.select_f32s(zero, simd.splat_f32s(0.0), normal)
    }

    #[inline(always)]
    fn sum_scale(_: &[u8], _: usize) -> f32 {
        4.0
    }

    #[inline(always)]
    fn row_scales(scales: &[u8], block: usize) -> Line {
        let mut line = [0.0; LINE];
        for (scale, &code) in line.iter_mut().zip(&scales.as_chunks::<LINE>().0[block]) {
            *scale = e8m0(code);
        }
        line
    }
}

#[cfg(test)]
mod tests {
    use pulp::Scalar;

    use super::*;
    use crate::ops::number::{e2m1, e4m3};

    #[test]
    fn every_f16_code_is_widened_exactly() {
        for code in 0..=u16::MAX {
            let want = half::f16::from_bits(code).to_f32();
            for (word, column) in [(code.into(), 0), (u32::from(code) << 16 | 7, 1)] {
                let got = F16::widen(Scalar, word, column) * F16::sum_scale(&[], 0);
                assert!(got == want || got.is_nan() && !want.is_finite(), "{code}");
            }
        }
    }

    /// A column of a word whose bytes are all `byte`, at a scale of 1.
    fn read<F: Format>(format: WeightFormat, byte: u8, column: usize) -> f32 {
        let (mut word, mut scales) = ([byte; 4], [127; LINE]);
        recode(format, &mut word, &mut scales);
        let scale = F::sum_scale(&scales, 0) * F::row_scales(&scales, 0)[0];
        F::widen(Scalar, u32::from_le_bytes(word), column) * scale
    }

    #[test]
    fn every_fp8_and_fp4_code_is_widened_exactly_and_nan_stays_nan() {
        for (byte, column) in (0..=255).flat_map(|byte| (0..8).map(move |column| (byte, column))) {
            let got = read::<Fp8>(WeightFormat::Fp8, byte, column / 2);
            assert!(got == e4m3(byte) || got.is_nan() && e4m3(byte).is_nan(), "{byte}");
            let got = read::<Mxfp4>(WeightFormat::Mxfp4, byte, column);
            assert_eq!(got, e2m1(byte >> (column % 2 * 4)), "{byte}");
        }
    }
}
