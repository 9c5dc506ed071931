//! A launch as plain data: which kernel, with which constants, grid and arguments.

use std::fmt::Write;

use super::args::Args;
use super::compiler::SOURCES;
use super::driver::{Address, Geometry};
use crate::ops::RowFormat;

/// When a kernel's blocks may begin; see `cuda/include/launch.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Start {
    /// After the kernel before it has ended, and the next only after its own end.
    Alone,
    /// Beside the kernel before it. It awaits its inputs itself, and then the next may begin.
    Early,
    /// As `Early`, but the next may begin at once.
    Leading,
}

/// One specialisation of a kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// The stem of its file in `cuda/`.
    pub file: &'static str,
    pub name: &'static str,
    pub threads: u32,
    /// Its dynamic shared memory.
    pub shared_bytes: u32,
    /// How many blocks must fit an SM together, which bounds their registers.
    resident_blocks: u32,
    pub start: Start,
    /// It uses instructions that later GPUs need not have, and so is compiled for `sm_120a` or the like.
    pub one_architecture: bool,
    constants: String,
}

impl Kernel {
    /// The kernel that is named like its file.
    pub fn new(file: &'static str, threads: u32) -> Self {
        Self {
            file,
            name: file,
            threads,
            shared_bytes: 0,
            resident_blocks: 1,
            start: Start::Alone,
            one_architecture: false,
            constants: String::new(),
        }
    }

    /// Another kernel of the same file.
    pub fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    pub fn shared(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }

    pub fn resident(self, resident_blocks: u32) -> Self {
        Self { resident_blocks, ..self }
    }

    pub fn starting(self, start: Start) -> Self {
        Self { start, ..self }
    }

    pub fn in_blocks_of(self, threads: u32) -> Self {
        Self { threads, ..self }
    }

    pub fn for_one_architecture(self) -> Self {
        Self { one_architecture: true, ..self }
    }

    /// Defines a macro, for a choice that the preprocessor must make.
    pub fn defining(mut self, name: &str) -> Self {
        self.constants += &format!("#define {name}\n");
        self
    }

    pub fn with(mut self, name: &str, value: impl Into<u32>) -> Self {
        // Writing to a string cannot fail.
        let _ = writeln!(self.constants, "constexpr unsigned {name} = {};", value.into());
        self
    }

    /// Defines a struct that holds the constants of a row's layout.
    pub fn with_format(mut self, name: &str, format: RowFormat) -> Self {
        let fields = format.constants().map(|(field, value)| format!("{field} = {value}"));
        let fields = fields.join(", ");
        let _ =
            writeln!(self.constants, "struct {name} {{ static constexpr unsigned {fields}; }};");
        self
    }

    pub fn launch(self, grid: [u32; 3], args: Args) -> Launch {
        let kernel = self.with("PARAMS_BYTES", args.bytes() as u32);
        Launch { kernel, grid, args, op: 0, overlaps: false }
    }

    /// The whole translation unit, less its headers.
    pub fn source(&self) -> String {
        let Self { file, name, threads, shared_bytes, resident_blocks, constants, .. } = self;
        let (path, text) = SOURCES
            .iter()
            .find(|(path, _)| path.strip_suffix(".cu") == Some(file))
            .expect("every kernel's file is embedded");
        format!(
            "#define KERNEL_{name}\n\
             constexpr unsigned THREADS = {threads}, SHARED_BYTES = {shared_bytes};\n\
             constexpr unsigned RESIDENT_BLOCKS = {resident_blocks};\n\
             {constants}#line 1 \"{path}\"\n{text}"
        )
    }
}

#[derive(Clone)]
pub struct Launch {
    pub kernel: Kernel,
    pub grid: [u32; 3],
    pub args: Args,
    /// The index of the op that it is for.
    pub op: usize,
    /// It may begin before the launch before it has ended.
    pub overlaps: bool,
}

impl Launch {
    pub fn geometry(&self) -> Geometry {
        let Kernel { threads, shared_bytes, .. } = self.kernel;
        Geometry { grid: self.grid, threads, shared_bytes, overlaps: self.overlaps }
    }

    /// The kernel's second argument. `ended` is 0, or where a profile wants the time of its end.
    pub fn pacing(&self, ended: Address) -> [u64; 2] {
        [ended, (self.kernel.start == Start::Leading).into()]
    }
}
