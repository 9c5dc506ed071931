//! DeepSeek-V4's forward pass, written once for every backend.

mod activations;
mod config;
mod dspark;
mod mtp;
mod pass;
mod weights;

use anyhow::Result;

use self::activations::Activations;
pub use self::config::Config;
use self::dspark::DSpark;
use self::mtp::Mtp;
use self::pass::Pass;
use self::weights::{Layer, Mixer, Reader};
use super::load::Loader;
use super::{Algorithm, Build, Drafter, DrafterBuild, Model, Shard, State, StateShape};
use crate::ops::{Batch, Matrix, Op, RowFormat, Tensor};

pub struct V4 {
    config: Config,
    shard: Shard,
    kv: RowFormat,
    embedding: Option<Matrix>,
    layers: Vec<Layer>,
    head: Option<(Mixer, Matrix)>,
    drafter: Option<DrafterWeights>,
    acts: Activations,
}

enum DrafterWeights {
    Mtp(Box<Mtp>),
    DSpark(Box<DSpark>),
}

impl DrafterWeights {
    fn declare(reader: &mut Reader, build: DrafterBuild) -> Result<Self> {
        Ok(match build.speculation.algorithm {
            Algorithm::Mtp => Self::Mtp(Mtp::declare(reader, build)?.into()),
            Algorithm::DSpark => Self::DSpark(DSpark::declare(reader, build)?.into()),
        })
    }
}

fn kv_format(config: &Config, build: &Build) -> RowFormat {
    RowFormat::with_rotary(build.kv, config.head_dim, config.qk_rope_head_dim)
}

impl V4 {
    pub fn declare(
        config: &Config,
        build: &Build,
        loader: &mut Loader,
        state: &mut StateShape,
    ) -> Result<Self> {
        let layers = build.shard.layers.clone();
        let (first, last) = (layers.start == 0, layers.end == config.num_hidden_layers);
        let mut reader = Reader { config, build, loader, state };
        Ok(Self {
            config: config.clone(),
            shard: build.shard.clone(),
            kv: kv_format(config, build),
            embedding: first.then(|| reader.vocabulary("embed")).transpose()?,
            layers: layers.map(|index| reader.main_layer(index)).collect::<Result<_>>()?,
            head: if last {
                Some((reader.head_mixer("")?, reader.vocabulary("head")?))
            } else {
                None
            },
            drafter: build
                .drafter
                .map(|build| DrafterWeights::declare(&mut reader, build))
                .transpose()?,
            acts: Activations::alloc(config, build, loader)?,
        })
    }
}

impl Model for V4 {
    fn trunk(&self, batch: Batch, state: &State) -> Vec<Op> {
        let mut pass = Pass::new(self, batch);
        let mut previous = Some(self.acts.coefficients[1]);
        if self.embedding.is_some() {
            pass.embed();
            previous = None;
        }
        for (layer, index) in self.layers.iter().zip(self.shard.layers.clone()) {
            previous = Some(pass.layer(layer, previous, state));
            if let Some(DrafterWeights::DSpark(dspark)) = &self.drafter {
                pass.ops.extend(dspark.tap(self, batch, index));
            }
        }
        match &self.drafter {
            Some(DrafterWeights::Mtp(mtp)) => pass.ops.extend(mtp.absorb(self, batch, state)),
            Some(DrafterWeights::DSpark(d)) => pass.ops.extend(d.absorb(self, batch, state)),
            None => {}
        }
        pass.ops
    }

    fn head(&self, batch: Batch) -> Vec<Op> {
        let Some((mixer, _)) = &self.head else { return Vec::new() };
        let mut pass = Pass::new(self, batch);
        pass.head(mixer);
        pass.ops
    }

    fn drafter(&self) -> Option<Box<dyn Drafter + '_>> {
        Some(match self.drafter.as_ref()? {
            DrafterWeights::Mtp(mtp) => Box::new((self, &**mtp)),
            DrafterWeights::DSpark(dspark) => Box::new((self, &**dspark)),
        })
    }

    fn logits(&self) -> Tensor {
        self.acts.logits
    }
}
