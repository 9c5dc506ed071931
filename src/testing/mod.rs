//! What tests share: skipping honestly, and finding the files that are not ours to distribute.

pub mod deepseek;
mod skip;

pub use self::skip::{lacking, or_skip, skip};
