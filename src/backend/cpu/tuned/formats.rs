//! Widening each format of weights in few instructions, and with no branch, so that loops vectorise.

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

/// Reads the code at the top of `word` as if it were normal, with an exponent bias of
/// `2^exponent_bits - 1`.
#[inline(always)]
fn as_normal(word: u32, exponent_bits: u32, mantissa_bits: u32) -> f32 {
    let fields = ((1 << (exponent_bits + mantissa_bits)) - 1) << (23 - mantissa_bits);
    let moved = (word.cast_signed() >> (8 - exponent_bits)).cast_unsigned();
    f32::from_bits(moved & (1 << 31 | fields) | (128 - (1 << exponent_bits)) << 23)
}

/// A [`WeightFormat`], as a type for which the loop is compiled.
pub trait Format {
    /// The weights in a word.
    const COLUMNS: usize;

    /// A weight, before either kind of scale.
    fn widen(word: u32, column: usize) -> f32;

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
    fn widen(word: u32, _: usize) -> f32 {
        f32::from_bits(word)
    }
}

impl Format for F16 {
    const COLUMNS: usize = 2;

    /// `half` would branch, and so keep the loop from using vectors.
    #[inline(always)]
    fn widen(word: u32, column: usize) -> f32 {
        let code = word >> (16 * column);
        let fields = code & 0x7fff;
        let bias = if fields >= 0x7c00 { 255 - 31 } else { 127 - 15 };
        let normal = f32::from_bits((fields << 13) + (bias << 23));
        let magnitude = if fields < 0x400 { fields as i32 as f32 * e8m0(127 - 24) } else { normal };
        f32::from_bits(magnitude.to_bits() | (code & 0x8000) << 16)
    }
}

impl Format for Bf16 {
    const COLUMNS: usize = 2;

    #[inline(always)]
    fn widen(word: u32, column: usize) -> f32 {
        f32::from_bits(if column == 0 { word << 16 } else { word & 0xffff_0000 })
    }
}

impl Format for Fp8 {
    const COLUMNS: usize = 4;

    #[inline(always)]
    fn widen(word: u32, column: usize) -> f32 {
        let normal = as_normal(word << (24 - 8 * column), 4, 3);
        let leading_bit = f32::from_bits(normal.to_bits() & 0xff80_0000);
        if normal.to_bits() & 0xf << 23 == 0 { 2.0 * (normal - leading_bit) } else { normal }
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
    fn widen(word: u32, column: usize) -> f32 {
        let normal = as_normal(word << (28 - 4 * column), 2, 1);
        let zero = as_normal(u32::from(Self::ZERO) << 28, 2, 1);
        if normal.to_bits() == zero.to_bits() { 0.0 } else { normal }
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
    use super::*;
    use crate::ops::number::{e2m1, e4m3};

    #[test]
    fn every_f16_code_is_widened_exactly() {
        for code in 0..=u16::MAX {
            let want = half::f16::from_bits(code).to_f32();
            for got in [F16::widen(code.into(), 0), F16::widen(u32::from(code) << 16 | 7, 1)] {
                assert!(got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(), "{code}");
            }
        }
    }

    /// A column of a word whose bytes are all `byte`, at a scale of 1.
    fn read<F: Format>(format: WeightFormat, byte: u8, column: usize) -> f32 {
        let (mut word, mut scales) = ([byte; 4], [127; LINE]);
        recode(format, &mut word, &mut scales);
        let scale = F::sum_scale(&scales, 0) * F::row_scales(&scales, 0)[0];
        F::widen(u32::from_le_bytes(word), column) * scale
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
