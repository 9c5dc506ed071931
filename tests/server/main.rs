//! Tests that drive the built binary over loopback, one module a subject.

mod cache;
mod cli;
#[cfg(unix)]
mod files;
mod harness;
mod released;
mod serve;
#[cfg(unix)]
mod start;
