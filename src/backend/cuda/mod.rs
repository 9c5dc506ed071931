//! The CUDA backend: the kernels in `cuda/`, compiled by NVRTC and replayed as graphs.
//!
//! `lower` plans a program's launches, `compiler` makes their kernels, and `rank` runs them. The
//! driver, NVRTC and NCCL are loaded at run time, so building Weir needs none of them.
//! `docs/cuda.md` describes the kernels.

mod args;
mod compiler;
mod driver;
mod identity;
mod kernel;
mod library;
mod lower;
mod memory;
mod nccl;
mod nvrtc;
mod queue;
mod rank;
#[cfg(test)]
mod tests;
mod weights;

use std::sync::Arc;

use self::compiler::Compiler;
use self::driver::{Card, Driver};
pub use self::identity::identify;
use self::lower::Target;
use self::nccl::Communicator;
use self::rank::Rank;
use super::{Device, DeviceError, Options, Result};

/// The first architecture with `cp.async` and bf16 tensor cores.
const OLDEST_ARCHITECTURE: u32 = 80;

/// How many cards the NVIDIA driver shows; 0 without one.
pub fn cards() -> u32 {
    Driver::start().map_or(0, |driver| driver.cards)
}

/// One backend for each rank, on the cards from `first_device` on. Its error says what is missing
/// and how to install it.
pub fn open(first_device: u32, ranks: u32, options: Options) -> Result<Vec<Device>> {
    let driver = Driver::start()?;
    if first_device.saturating_add(ranks) > driver.cards {
        return Err(DeviceError(format!(
            "{ranks} NVIDIA card(s) from number {first_device} on are needed, but {} are visible",
            driver.cards
        )));
    }
    let ordinals = first_device..first_device + ranks;
    let cards: Vec<_> = ordinals.map(|i| supported(driver.card(i)?)).collect::<Result<_>>()?;
    let compiler = Arc::new(Compiler::new(driver.version)?);
    let devices: Vec<_> = cards.iter().map(|card| card.device).collect();
    let group = if ranks > 1 { Communicator::group(&devices, driver.version)? } else { Vec::new() };
    // Ranks repeat some work and must get the same bits, so all divide it alike.
    let processors = cards.iter().map(|card| card.processors).min().unwrap_or(1);
    let target = Target { processors, ranks, deterministic: options.deterministic };
    let mut group = group.into_iter();
    let open =
        |card| Ok(Box::new(Rank::new(card, compiler.clone(), group.next(), target)?) as Device);
    cards.iter().map(open).collect()
}

fn supported(card: Card) -> Result<Card> {
    match card.architecture {
        OLDEST_ARCHITECTURE.. => Ok(card),
        older => Err(DeviceError(format!(
            "{} is sm_{older}, and the CUDA kernels need sm_{OLDEST_ARCHITECTURE} (Ampere) or later",
            card.name
        ))),
    }
}
