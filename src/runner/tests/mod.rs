//! The runner, the models and the backends together, against the oracle and against themselves.

mod flash;
mod goldens;
mod harness;
mod invariance;
mod loading;
mod oracle;
mod state;
