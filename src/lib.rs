//! Weir, an inference server for DeepSeek-V4.
//!
//! The product is the `weir` binary; [`main`] is the library's only public item. Each module below
//! imports only from those listed after it. `docs/internals/architecture.md` follows a request through them.

// A browser uses only part of the modules below `browser`. The native build finds what is dead.
#![cfg_attr(target_arch = "wasm32", allow(dead_code, unused_imports))]

#[cfg(fuzzing)]
#[path = "../fuzz/targets.rs"]
pub mod fuzz_targets;

#[cfg(not(target_arch = "wasm32"))]
#[doc(hidden)]
pub mod internals;

#[cfg(not(target_arch = "wasm32"))]
mod cli;

#[cfg(not(target_arch = "wasm32"))]
mod supervisor;

#[cfg(not(target_arch = "wasm32"))]
mod server;

#[cfg(not(target_arch = "wasm32"))]
mod api;

#[cfg(not(target_arch = "wasm32"))]
mod simulator;

#[cfg(not(target_arch = "wasm32"))]
mod router;

#[cfg(not(target_arch = "wasm32"))]
mod worker;

#[cfg(not(target_arch = "wasm32"))]
mod rpc;

#[cfg(not(target_arch = "wasm32"))]
mod doctor;

#[cfg(not(target_arch = "wasm32"))]
mod telemetry;

#[cfg(target_arch = "wasm32")]
mod browser;

pub mod config;

#[cfg(not(target_arch = "wasm32"))]
mod transport;

mod scheduler;

mod runner;

mod text;

#[cfg(not(target_arch = "wasm32"))]
mod hub;

#[cfg(not(target_arch = "wasm32"))]
mod loadgen;

mod model;

mod backend;

mod ops;

mod executor;

mod request;

mod progress;

mod setting;

#[cfg(not(target_arch = "wasm32"))]
mod folders;

#[cfg(not(target_arch = "wasm32"))]
mod https;

mod bom;

mod units;

#[cfg(any(test, fuzzing))]
pub mod fuzz;

#[cfg(test)]
mod testing;

#[cfg(not(target_arch = "wasm32"))]
pub use cli::main;
