//! Refuses a start that cannot work before the weights are downloaded, from the model's small files
//! and the host: the flags, NVIDIA's libraries, and the memory of the GPUs and of the host.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;
use tracing::subscriber::{NoSubscriber, with_default};

use super::{
    device::DeviceFlags,
    plan,
    serve::{ModelFlags, ServeFlags, Sources},
};
use crate::{
    hub::Needs,
    model::{Checkpoint, Config, Source},
    progress,
    worker::{HostSize, memory},
};

/// The flags that decide what one worker needs.
pub struct Worker {
    device: DeviceFlags,
    host_cache: Option<HostSize>,
}

impl Worker {
    pub fn new(flags: &ServeFlags) -> Result<Self> {
        Ok(Self { device: flags.device.clone(), host_cache: flags.scheduling.config()?.host_size })
    }
}

/// A host cache that is given in bytes can be refused before the model is even looked for.
pub fn check_host_cache(flags: &ServeFlags) -> Result<()> {
    match flags.scheduling.config()?.host_size {
        Some(HostSize::Bytes(bytes)) => memory::check_room_for(bytes),
        _ => Ok(()),
    }
}

/// Finds the model, and downloads its weights only if `workers` could run it side by side. That is
/// given the folder with the model's config. Blocks.
pub fn find_model(
    model: &ModelFlags,
    needs: Needs,
    workers: impl FnOnce(&Path) -> Result<Vec<Worker>>,
) -> Result<Sources> {
    let sources = model.find(if needs == Needs::Weights { Needs::BeforeWeights } else { needs })?;
    let dir = &sources.model_dir;
    progress::begin("checking the model against this host");
    let checkpoint = (needs == Needs::Weights).then(|| Checkpoint::open(dir).ok()).flatten();
    let lacks_weights = needs == Needs::Weights && checkpoint.is_none();
    let config = Config::read(dir)?;
    if lacks_weights {
        sources.load_text()?;
        config.check_expert_dtype()?;
    }
    // Dummy weights have the formats of the model's release.
    check(&config, &checkpoint.map_or(Source::Dummy, Source::Checkpoint), &workers(dir)?)?;
    progress::begin_unwatched();
    if lacks_weights { model.find(needs) } else { Ok(sources) }
}

fn check(config: &Config, source: &Source, workers: &[Worker]) -> Result<()> {
    let (mut host_cache, mut host_weights) = (0u64, 0);
    // By first GPU. Workers have the same GPUs, or none in common.
    let mut gpu_bytes = BTreeMap::new();
    for Worker { device: flags, host_cache: size } in workers {
        let ranks = flags.memory.tp_size;
        let devices = flags.backend.stand_ins(ranks, flags.is_float32())?;
        let (backend, gpu_memory) = (
            devices[0].caps().backend,
            devices.iter().filter_map(|device| device.caps().memory_bytes).min(),
        );
        // The worker logs its choices when it makes them again.
        let builders = with_default(NoSubscriber::new(), || flags.draw(config, source, devices));
        let bytes = builders?.remove(0).plan(&[])?.bytes;
        if let Some(memory) = gpu_memory {
            let total = gpu_bytes.entry(flags.backend.base_gpu_id).or_default();
            *total += bytes.total();
            plan::check_fit(*total, memory)?;
        } else if backend == "cpu" {
            host_weights += u64::from(ranks) * bytes.weights;
        }
        let cache = size.map_or(0, |size| size.bytes(bytes.pages + bytes.snapshots));
        host_cache = host_cache.saturating_add(cache);
    }
    memory::check_room_for_workers(workers.len(), host_weights, host_cache)
}
