//! Finds adapters, and opens a device on one.

use wgpu::{Adapter, AdapterInfo, DeviceType};

use super::profile::Profile;
use crate::backend::{DeviceError, Options, Result};

/// Shaders index words with 32 bits, and keep the top two of a vector's index for themselves.
const MAX_BUFFER_BYTES: u64 = 1 << 32;

/// Which adapters may be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Adapters {
    Hardware,
    /// Also a software rasteriser, if there is nothing better.
    Any,
}

/// The best adapter, and the others of its model, so that all ranks run the same kernels.
pub async fn find(allowed: Adapters) -> Result<Vec<Adapter>> {
    let instance =
        wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let mut found = offered(&instance).await;
    let seen: Vec<_> = found.iter().map(|adapter| describe(&adapter.get_info())).collect();
    found.retain(|adapter| {
        let flags = adapter.get_downlevel_capabilities().flags;
        flags.contains(wgpu::DownlevelFlags::COMPUTE_SHADERS)
            && (allowed == Adapters::Any || !is_software(&adapter.get_info()))
    });
    let best = found.iter().map(Adapter::get_info).min_by_key(preference);
    let best = best.ok_or_else(|| DeviceError(none_usable(allowed, &seen)))?;
    found.retain(|adapter| describe(&adapter.get_info()) == describe(&best));
    Ok(found)
}

/// A browser offers one adapter, and unless it is asked for speed, a laptop's weaker one.
async fn offered(instance: &wgpu::Instance) -> Vec<Adapter> {
    if cfg!(not(target_arch = "wasm32")) {
        return instance.enumerate_adapters(wgpu::Backends::all()).await;
    }
    let power_preference = wgpu::PowerPreference::HighPerformance;
    let options = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
    instance.request_adapter(&options).await.into_iter().collect()
}

/// Lower is better. OpenGL is a last resort: it hides a card's type and has no subgroups.
fn preference(info: &AdapterInfo) -> (u8, bool) {
    let kind = match info.device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    };
    (kind, info.backend == wgpu::Backend::Gl)
}

fn is_software(info: &AdapterInfo) -> bool {
    info.device_type == DeviceType::Cpu
}

pub fn describe(info: &AdapterInfo) -> String {
    let software = if is_software(info) { ", software" } else { "" };
    format!("{} ({:?}{software})", info.name, info.backend)
}

fn none_usable(allowed: Adapters, seen: &[String]) -> String {
    let seen = if seen.is_empty() { "none".into() } else { seen.join(", ") };
    let wanted = if allowed == Adapters::Hardware { "hardware adapter" } else { "adapter" };
    format!(
        "wgpu has no {wanted} that runs compute shaders (found: {seen}). Install your GPU's driver \
         with Vulkan support; on Debian and Ubuntu, `apt install libvulkan1 mesa-vulkan-drivers` \
         covers AMD, Intel and a software device"
    )
}

/// What to ask of a device, and how to use it.
pub struct Request {
    pub limits: wgpu::Limits,
    pub profile: Profile,
}

impl Request {
    /// All that the adapter offers. `f16_subnormals` is still to be confirmed by the probe.
    pub fn best(adapter: &Adapter, options: Options) -> Self {
        let limits = adapter.limits();
        let largest = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
        let max_buffer_bytes = largest.min(MAX_BUFFER_BYTES) / 16 * 16;
        let profile = Profile {
            software: is_software(&adapter.get_info()),
            // Browsers demand a directive that naga refuses, and lack some of the built-ins.
            subgroups: cfg!(not(target_arch = "wasm32"))
                && adapter.features().contains(wgpu::Features::SUBGROUP),
            f16_subnormals: true,
            deterministic: options.deterministic,
            max_buffer_bytes,
            split_bytes: max_buffer_bytes,
        };
        Self { limits, profile }
    }

    pub async fn open(&self, adapter: &Adapter) -> Result<(wgpu::Device, wgpu::Queue)> {
        let mut required_features = wgpu::Features::empty();
        required_features.set(wgpu::Features::SUBGROUP, self.profile.subgroups);
        let descriptor = wgpu::DeviceDescriptor {
            required_features,
            required_limits: self.limits.clone(),
            ..Default::default()
        };
        adapter.request_device(&descriptor).await.map_err(|error| {
            DeviceError(format!("opening {}: {error}", describe(&adapter.get_info())))
        })
    }
}
