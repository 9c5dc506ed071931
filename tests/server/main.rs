//! Tests that drive the built binary over loopback, one module a subject.

mod cache;
mod cli;
mod harness;
mod serve;
