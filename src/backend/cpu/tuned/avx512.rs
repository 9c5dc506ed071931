//! Two shortcuts in widening that only AVX-512 has. With any other instructions they give `None`,
//! which is settled when the loop is compiled.

#![cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]

use pulp::Simd;

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn as_v4<S: Simd>(simd: S) -> Option<pulp::x86::V4> {
    (&simd as &dyn std::any::Any).downcast_ref().copied()
}

/// The entries of `table` that the lowest four bits of each word name.
#[inline(always)]
pub fn look_up<S: Simd>(simd: S, table: [f32; 16], words: S::u32s) -> Option<S::f32s> {
    #[cfg(target_arch = "x86_64")]
    if let Some(v4) = as_v4(simd) {
        use bytemuck::cast;
        return Some(cast(v4.avx512f._mm512_permutexvar_ps(cast(words), cast(table))));
    }
    None
}

/// One byte of each of the first pairs, an E4M3 code, read with the exponent bias of f16.
#[inline(always)]
pub fn e4m3_as_f16<S: Simd>(simd: S, pairs: &[u16], byte: usize) -> Option<S::f32s> {
    #[cfg(target_arch = "x86_64")]
    if let Some(pulp::x86::V4 { avx2, avx512f, .. }) = as_v4(simd) {
        use bytemuck::cast;
        let pairs = cast(*pairs.first_chunk::<16>()?);
        let high = if byte == 0 { avx2._mm256_slli_epi16::<8>(pairs) } else { pairs };
        let halves =
            avx2._mm256_and_si256(avx2._mm256_srai_epi16::<1>(high), cast([0xbf80_u16; 16]));
        return Some(cast(avx512f._mm512_cvtph_ps(halves)));
    }
    None
}
