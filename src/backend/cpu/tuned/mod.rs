//! The fast GEMMs and attention. The case table checks them against the plain ones.
//!
//! All of it rests on one loop, in [`kernel`]. Each of its sums runs over the columns in order and
//! in one lane, so a result's bits depend on the CPU but never on the tile or the thread.

mod attention;
mod formats;
mod kernel;
mod stack;
mod x86;

pub use self::attention::History;
pub use self::stack::Banded;
