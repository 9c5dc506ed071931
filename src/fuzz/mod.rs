//! What a fuzz target is. There is one for each parser of Weir's own, and none is in the product.
//!
//! Each target lives beside its parser, where a test feeds it seeded mutations of its samples.
//! `fuzz/targets.rs` lists them, and `fuzz/run` feeds them from libFuzzer.

#[cfg(test)]
mod mutation;

pub struct Target {
    pub name: &'static str,
    /// Panics if the parser breaks an invariant on these bytes. Refusing them breaks none.
    pub run: fn(&[u8]),
    /// Valid inputs, for mutations to start from.
    pub samples: fn() -> Vec<Vec<u8>>,
}
