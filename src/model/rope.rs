//! Rotary frequencies and their table of angles.
//!
//! Frequencies and angles are rounded to f32 where the models' own code rounds them. Near position
//! 10^6 that moves an angle by hundredths of a radian, so more precision would be less faithful.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

use super::config::check_positive;

/// A config's `rope_scaling` or `rope_parameters`.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Scaling {
    r#type: Option<String>,
    rope_type: Option<String>,
    pub rope_theta: Option<f32>,
    factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    truncate: Option<bool>,
    attention_factor: Option<f32>,
    mscale: Option<f32>,
    mscale_all_dim: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
}

impl Scaling {
    fn kind(&self) -> String {
        self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default").to_lowercase()
    }

    /// Fills in what YaRN may leave to the model's `max_position_embeddings`.
    pub fn with_yarn_defaults(mut self, max_positions: u32) -> Self {
        if self.kind() == "yarn" {
            let original =
                *self.original_max_position_embeddings.get_or_insert(max_positions as f32);
            self.factor.get_or_insert(max_positions as f32 / original);
        }
        self
    }

    /// The context that YaRN stretches the trained one to; 0 without YaRN.
    pub fn yarn_context_tokens(&self) -> u32 {
        let sizes = self.factor.zip(self.original_max_position_embeddings);
        sizes
            .filter(|_| self.kind() == "yarn")
            .map_or(0, |(factor, original)| (factor * original) as u32)
    }

    /// What YaRN multiplies both queries and keys by, in a Llama-style model. V4 has no such
    /// factor.
    pub fn attention_factor(&self) -> f32 {
        if self.kind() != "yarn" {
            return 1.0;
        }
        let of = |weight: f32| 1.0 + 0.1 * weight * self.factor.unwrap_or(1.0).max(1.0).ln();
        self.attention_factor.unwrap_or(match self.mscale.zip(self.mscale_all_dim) {
            Some((own, all)) if own != 0.0 && all != 0.0 => of(own) / of(all),
            _ => of(1.0),
        })
    }

    /// The angle that each pair turns by from one position to the next.
    pub fn frequencies(&self, theta: f32, pairs: u32) -> Result<Vec<f32>> {
        let frequencies = self.scaled(theta, pairs)?;
        ensure!(
            frequencies.iter().all(|frequency| (0.0..=TAU as f32).contains(frequency)),
            "`rope_theta` {theta} and `rope_scaling` give an angle that is not within one turn"
        );
        Ok(frequencies)
    }

    fn scaled(&self, theta: f32, pairs: u32) -> Result<Vec<f32>> {
        let required = |name: &str, value: Option<f32>| {
            let value = value.unwrap_or(0.0);
            check_positive(&[(&format!("rope_scaling.{name}"), value)]).map(|()| value)
        };
        let factor = || required("factor", self.factor);
        let original =
            || required("original_max_position_embeddings", self.original_max_position_embeddings);
        let base = (0..pairs)
            .map(|i| 1.0 / f64::from(theta).powf(f64::from(i as f32 / pairs as f32)) as f32);
        // How far each pair is slowed: 0 not at all, 1 by the whole factor.
        let (factor, slowing): (f32, Vec<f32>) = match self.kind().as_str() {
            "default" => return Ok(base.collect()),
            "linear" => (factor()?, vec![1.0; pairs as usize]),
            "yarn" => {
                let original = f64::from(original()?);
                let turn = |turns: f32| {
                    f64::from(pairs) * (original / (TAU * f64::from(turns))).ln()
                        / f64::from(theta).ln()
                };
                let mut ends =
                    [self.beta_fast.unwrap_or(32.0), self.beta_slow.unwrap_or(1.0)].map(turn);
                if self.truncate != Some(false) {
                    ends = [ends[0].floor(), ends[1].ceil()];
                }
                let (low, high) =
                    (ends[0].max(0.0) as f32, ends[1].min(f64::from(2 * pairs - 1)) as f32);
                let span = if high == low { 0.001 } else { high - low };
                (factor()?, (0..pairs).map(|i| (i as f32 - low) / span).collect())
            }
            "llama3" => {
                let low = required("low_freq_factor", self.low_freq_factor)?;
                let (high, original) =
                    (required("high_freq_factor", self.high_freq_factor)?, original()?);
                let turns = base.clone().map(|frequency| original * frequency / TAU as f32);
                (factor()?, turns.map(|turns| (high - turns) / (high - low)).collect())
            }
            other => bail!("`rope_scaling` of type {other:?} is not supported"),
        };
        let blend = |(base, slowing): (f32, f32)| {
            let slowing = slowing.clamp(0.0, 1.0);
            base / factor * slowing + base * (1.0 - slowing)
        };
        Ok(base.zip(slowing).map(blend).collect())
    }
}

/// The rows of a [`Rope`](crate::ops::Rope) table for these positions.
pub fn table(frequencies: &[f32], positions: std::ops::Range<u32>) -> Vec<[f32; 2]> {
    let angles =
        positions.flat_map(|position| frequencies.iter().map(move |f| position as f32 * f));
    angles
        .map(|angle| f64::from(angle).sin_cos())
        .map(|(sin, cos)| [cos as f32, sin as f32])
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn assert_close(got: [f32; 3], want: [f32; 3]) {
        assert!(got.iter().zip(want).all(|(got, want)| (got / want - 1.0).abs() < 2e-6), "{got:?}");
    }

    #[test]
    fn yarn_gives_flash_its_frequencies() {
        let scaling =
            json!({"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536});
        let f =
            serde_json::from_value::<Scaling>(scaling).unwrap().frequencies(160_000.0, 32).unwrap();
        assert_close([f[1], f[16], f[31]], [0.687656, 2.265625e-3, 5.680529e-7]);
    }

    #[test]
    fn the_last_position_turns_by_the_f32_product() {
        // 1,048,575 x 0.7f32 is 734,002.4875, which f32 rounds to 734,002.5.
        let [cos, sin] = table(&[0.7], 1_048_575..1_048_576)[0];
        assert_eq!([cos, sin], [734_002.5f64.cos() as f32, 734_002.5f64.sin() as f32]);
    }
}
