//! One worker's decisions: whom to admit, what each step computes, and what stays cached where.
//!
//! Nothing here does I/O, reads a clock, takes a lock or knows a device. A driver makes a
//! [`Sequence`] from each request, feeds the [`Scheduler`] and carries out its [`Action`]s, so the
//! server and the simulation differ only in their drivers.

mod admission;
pub mod cache;
mod lanes;
pub mod protocol;
mod queue;
mod scheduler;
mod sequence;
#[cfg(test)]
pub mod sim;
mod steering;
mod validate;

#[cfg(fuzzing)]
pub use self::scheduler::fuzz;
pub use self::{
    admission::Limits,
    scheduler::{Action, Config, Gauges, HandOffConfig, RequestId, Scheduler, Totals},
    sequence::{Record, Sequence},
};
