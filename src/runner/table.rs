//! All of a runner's programs: listed first, so that they can be tuned, and then prepared.

use crate::backend::{Backend, ProgramId, Result};
use crate::ops::Op;
use crate::progress;

/// An entry of a [`ProgramTable`].
#[derive(Clone, Copy)]
pub struct Program(usize);

#[derive(Default)]
pub struct ProgramTable {
    ops: Vec<Vec<Op>>,
    /// Empty until [`prepare`](Self::prepare).
    prepared: Vec<ProgramId>,
    /// What the latest step asked for, in order.
    latest: Vec<Program>,
}

impl ProgramTable {
    /// Programs share their scratch memory, so add the largest first.
    pub fn add(&mut self, ops: Vec<Op>) -> Program {
        self.ops.push(ops);
        Program(self.ops.len() - 1)
    }

    /// Compiles and captures every program.
    pub fn prepare(&mut self, device: &mut dyn Backend) -> Result<()> {
        let prepare = |ops: &Vec<Op>| device.prepare(ops).inspect(|_| progress::advance());
        self.prepared = self.ops.iter().map(prepare).collect::<Result<_>>()?;
        Ok(())
    }

    pub fn begin_step(&mut self) {
        self.latest.clear();
    }

    /// Queues a program. Before the table is prepared it is only recorded, which is how tuning
    /// learns what a step runs.
    pub fn run(&mut self, program: Program, device: &mut dyn Backend) -> Result<()> {
        self.latest.push(program);
        self.prepared.get(program.0).map_or(Ok(()), |&prepared| device.run(prepared))
    }
}

/// For tuning and the step benchmark.
#[cfg(not(target_arch = "wasm32"))]
impl ProgramTable {
    pub fn all(&self) -> &[Vec<Op>] {
        &self.ops
    }

    /// The programs of the latest step, in order.
    pub fn latest(&self) -> Vec<Vec<Op>> {
        self.latest.iter().map(|program| self.ops[program.0].clone()).collect()
    }

    /// As [`prepare`](Self::prepare), for a rank that runs without the others.
    pub fn prepare_without_collectives(&mut self, device: &mut dyn Backend) -> Result<()> {
        let prepare = |ops: &Vec<Op>| device.prepare(&without_collectives(ops));
        self.prepared = self.ops.iter().map(prepare).collect::<Result<_>>()?;
        Ok(())
    }
}

#[cfg(not(target_arch = "wasm32"))]
pub fn without_collectives(ops: &[Op]) -> Vec<Op> {
    ops.iter().filter(|op| !op.is_collective()).cloned().collect()
}
