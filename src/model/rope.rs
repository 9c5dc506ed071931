//! Rotary frequencies and their table of angles.
//!
//! Frequencies and angles are rounded to f32 where the models' own code rounds them. Near position
//! 10^6 that moves an angle by hundredths of a radian, so more precision would be less faithful.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};

use super::config::check_positive;
use super::keys::{self, Keys, Spelling};

/// A rotary embedding, whichever way the config spelled it.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// The angle that each pair turns by from one position to the next.
    pub frequencies: Vec<f32>,
    /// What YaRN multiplies both queries and keys by.
    pub attention_factor: f32,
    /// The context that YaRN stretches the trained one to; 0 without YaRN.
    pub yarn_context_tokens: u32,
}

/// The lengths of context that a config gives outside its scaling.
#[derive(Clone, Copy)]
pub struct Lengths {
    longest: f32,
    original: Option<f32>,
}

impl Lengths {
    pub fn read(keys: &mut Keys, max_positions: u32) -> Result<Self> {
        Ok(Self { longest: max_positions as f32, original: keys.get(ORIGINAL)? })
    }
}

const ORIGINAL: &str = "original_max_position_embeddings";

/// A config's `rope_scaling` or `rope_parameters`.
pub struct Scaling {
    name: String,
    kind: String,
    theta: Option<f32>,
    rotary_share: Option<f64>,
    factor: Option<f32>,
    original: Option<f32>,
    /// `beta_fast` and `beta_slow`.
    betas: [f32; 2],
    pub truncate: bool,
    pub attention_factor: Option<f32>,
    /// `mscale` and `mscale_all_dim`.
    mscales: Option<(f32, f32)>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
}

impl Default for Scaling {
    fn default() -> Self {
        Self {
            name: "rope_scaling".into(),
            kind: "default".into(),
            theta: None,
            rotary_share: None,
            factor: None,
            original: None,
            betas: [32.0, 1.0],
            truncate: true,
            attention_factor: None,
            mscales: None,
            low_freq_factor: None,
            high_freq_factor: None,
        }
    }
}

impl Scaling {
    pub fn read(mut keys: Keys) -> Result<Self> {
        let (usual, name) = (Self::default(), keys.path().to_owned());
        let kinds = [keys.spelling::<String>("rope_type")?, keys.spelling("type")?];
        let kind = keys::agreed(kinds.map(|(key, kind)| (key, kind.map(|it| it.to_lowercase()))))?;
        let kind = kind.unwrap_or(usual.kind);
        let factor = keys.get("factor")?;
        match kind.as_str() {
            "default" => ensure!(
                factor.is_none_or(|factor| factor == 1.0),
                "`{name}.factor` needs a `rope_type` that scales, such as \"yarn\""
            ),
            "linear" | "yarn" | "llama3" => {}
            other => bail!("`{name}` of type {other:?} is not supported"),
        }
        let [fast, slow] = usual.betas;
        let scaling = Self {
            name,
            kind,
            theta: keys.get("rope_theta")?,
            rotary_share: keys.get("partial_rotary_factor")?,
            factor,
            original: keys.get(ORIGINAL)?,
            betas: [keys.get("beta_fast")?.unwrap_or(fast), keys.get("beta_slow")?.unwrap_or(slow)],
            truncate: keys.get("truncate")?.unwrap_or(usual.truncate),
            attention_factor: keys.get("attention_factor")?,
            mscales: keys.get("mscale")?.zip(keys.get("mscale_all_dim")?),
            low_freq_factor: keys.get("low_freq_factor")?,
            high_freq_factor: keys.get("high_freq_factor")?,
        };
        // YaRN's own code has these, and other servers apply them.
        keys.fixed("attn_factor", 1)?;
        keys.fixed("extrapolation_factor", 1)?;
        keys.skip("finetuned");
        keys.refuse_unread().map(|()| scaling)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn theta(&self) -> Spelling<f32> {
        (format!("{}.rope_theta", self.name), self.theta)
    }

    /// The share of a head that turns.
    pub fn rotary_share(&self) -> Spelling<f64> {
        (format!("{}.partial_rotary_factor", self.name), self.rotary_share)
    }

    pub fn rope(&self, theta: f32, pairs: u32, lengths: Lengths) -> Result<Rope> {
        let (name, is_yarn) = (&self.name, self.kind == "yarn");
        let original = self.original.unwrap_or(lengths.longest);
        if is_yarn || self.kind == "llama3" {
            let inner = (format!("{name}.{ORIGINAL}"), Some(original));
            keys::agreed([inner, (ORIGINAL.into(), lengths.original)])?;
        }
        let factor = self.factor.or(is_yarn.then_some(lengths.longest / original));
        let frequencies = self.frequencies(theta, pairs, factor, original)?;
        ensure!(
            frequencies.iter().all(|frequency| (0.0..=TAU as f32).contains(frequency)),
            "`rope_theta` {theta} and `{name}` give an angle that is not within one turn"
        );
        let Some(factor) = factor.filter(|_| is_yarn) else {
            return Ok(Rope { frequencies, attention_factor: 1.0, yarn_context_tokens: 0 });
        };
        let of = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let attention_factor = self.attention_factor.unwrap_or(match self.mscales {
            Some((own, all)) if own != 0.0 && all != 0.0 => of(own) / of(all),
            _ => of(1.0),
        });
        check_positive(&[(&format!("{name}.attention_factor"), attention_factor)])?;
        Ok(Rope { frequencies, attention_factor, yarn_context_tokens: (factor * original) as u32 })
    }

    fn frequencies(
        &self,
        theta: f32,
        pairs: u32,
        factor: Option<f32>,
        original: f32,
    ) -> Result<Vec<f32>> {
        let required = |key: &str, value: Option<f32>| {
            let value = value.unwrap_or(0.0);
            check_positive(&[(&format!("{}.{key}", self.name), value)]).map(|()| value)
        };
        let factor = || required("factor", factor);
        let original = || required(ORIGINAL, Some(original));
        let base = (0..pairs)
            .map(|i| 1.0 / f64::from(theta).powf(f64::from(i as f32 / pairs as f32)) as f32);
        // How far each pair is slowed: 0 not at all, 1 by the whole factor.
        let (factor, slowing): (f32, Vec<f32>) = match self.kind.as_str() {
            "linear" => (factor()?, vec![1.0; pairs as usize]),
            "yarn" => {
                let original = f64::from(original()?);
                let turn = |turns: f32| {
                    f64::from(pairs) * (original / (TAU * f64::from(turns))).ln()
                        / f64::from(theta).ln()
                };
                let [fast, slow] = self.betas.map(Some);
                let mut ends =
                    [required("beta_fast", fast)?, required("beta_slow", slow)?].map(turn);
                if self.truncate {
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
            _ => return Ok(base.collect()),
        };
        let blend = |(base, slowing): (f32, f32)| {
            let slowing = slowing.clamp(0.0, 1.0);
            base / factor * slowing + base * (1.0 - slowing)
        };
        Ok(base.zip(slowing).map(blend).collect())
    }
}

/// What `rope_scaling` and `rope_parameters` both come to, from those that the config has.
pub fn agreed<T: PartialEq>(mut given: Vec<T>) -> Result<Option<T>> {
    given.dedup();
    ensure!(
        given.len() < 2,
        "`rope_scaling` disagrees with `rope_parameters`; move its keys into `rope_parameters`"
    );
    Ok(given.pop())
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
        let scaling = Scaling::read(Keys::new(&scaling).unwrap()).unwrap();
        let lengths = Lengths { longest: 1_048_576.0, original: None };
        let f = scaling.rope(160_000.0, 32, lengths).unwrap().frequencies;
        assert_close([f[1], f[16], f[31]], [0.687656, 2.265625e-3, 5.680529e-7]);
    }

    #[test]
    fn the_last_position_turns_by_the_f32_product() {
        // 1,048,575 x 0.7f32 is 734,002.4875, which f32 rounds to 734,002.5.
        let [cos, sin] = table(&[0.7], 1_048_575..1_048_576)[0];
        assert_eq!([cos, sin], [734_002.5f64.cos() as f32, 734_002.5f64.sin() as f32]);
    }
}
