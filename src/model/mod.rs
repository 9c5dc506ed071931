//! model

#[cfg(not(target_arch = "wasm32"))]
pub mod hub;
pub mod json;
