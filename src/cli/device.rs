//! The flags that choose a device, and the start of an executor on it.

use std::path::Path;

use clap::Args;

use crate::executor::Executor;

#[derive(Args, Clone, Debug)]
pub struct DeviceFlags {}

pub fn start(_: &DeviceFlags, dir: &Path) -> anyhow::Result<Box<dyn Executor + Send>> {
    anyhow::bail!("cannot run {}: this build has no model runner", dir.display())
}
