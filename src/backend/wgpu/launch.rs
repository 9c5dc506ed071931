//! One dispatch, described without a device: a shader, what specialises it, and what it is given.

use std::ops::Range;

use crate::ops::{Batch, BufferId, Norm, Pool, Ring, Rope, RowFormat, Tensor};

/// Everything that a shader's text depends on. Each distinct kernel is one pipeline.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// The file in `shaders/`, without its extension.
    pub shader: &'static str,
    /// WGSL constants, which the template can also test and count to.
    pub constants: Vec<(&'static str, u32)>,
    /// Words that only the template sees.
    pub choices: Vec<(&'static str, String)>,
    /// The names and types of the fields of the uniform `params`.
    pub params: Vec<(&'static str, &'static str)>,
}

#[derive(Clone, Copy, Debug)]
pub enum Resource {
    Buffer(BufferId),
    Values {
        matrix: u32,
        shard: usize,
    },
    Scales {
        matrix: u32,
        shard: usize,
    },
    /// One of the buffers that all ops share, and the bytes needed. Nothing in it outlasts an op.
    Scratch {
        slot: usize,
        bytes: u64,
    },
}

/// How many scratch buffers one op may use.
pub const SCRATCH_SLOTS: usize = 4;

impl From<BufferId> for Resource {
    fn from(buffer: BufferId) -> Self {
        Self::Buffer(buffer)
    }
}

impl From<Tensor> for Resource {
    fn from(tensor: Tensor) -> Self {
        Self::Buffer(tensor.buffer)
    }
}

#[derive(Clone, Debug)]
pub struct Launch {
    pub kernel: Kernel,
    /// The bits of each of the kernel's params.
    pub values: Vec<u32>,
    /// By the name of the shader's variable. Those that it does not declare are not bound.
    pub resources: Vec<(&'static str, Resource)>,
    pub groups: [u32; 3],
}

impl Launch {
    pub fn new(shader: &'static str, groups: [u32; 3]) -> Self {
        let kernel = Kernel { shader, constants: vec![], choices: vec![], params: vec![] };
        Self { kernel, values: vec![], resources: vec![], groups }
    }

    pub fn constant(mut self, name: &'static str, value: impl Into<u32>) -> Self {
        self.kernel.constants.push((name, value.into()));
        self
    }

    pub fn choice(mut self, name: &'static str, value: impl ToString) -> Self {
        self.kernel.choices.push((name, value.to_string()));
        self
    }

    /// Which of its op's launches this is.
    pub fn stage(self, name: &str) -> Self {
        self.choice("stage", name)
    }

    pub fn param(mut self, name: &'static str, value: impl Into<u32>) -> Self {
        self.kernel.params.push((name, "u32"));
        self.values.push(value.into());
        self
    }

    pub fn float(mut self, name: &'static str, value: f32) -> Self {
        self.kernel.params.push((name, "f32"));
        self.values.push(value.to_bits());
        self
    }

    pub fn bind(mut self, name: &'static str, resource: impl Into<Resource>) -> Self {
        self.resources.push((name, resource.into()));
        self
    }

    pub fn bind_any(self, name: &'static str, buffer: Option<BufferId>) -> Self {
        buffer.into_iter().fold(self, |launch, buffer| launch.bind(name, buffer))
    }

    /// What `include/batch.wgsl` needs.
    pub fn batch(self, batch: &Batch) -> Self {
        self.constant("ROWS_WORD", Batch::ROWS_WORD)
            .constant("ROW_WORDS", Batch::ROW_WORDS)
            .param("outputs_word", batch.outputs_word)
            .bind("batch", batch.buffer)
    }

    /// What `include/span.wgsl` needs.
    pub fn span(self, batch: &Batch, rows: &Range<u32>) -> Self {
        self.batch(batch).param("first_row", rows.start).param("span_rows", rows.end - rows.start)
    }

    /// What `include/rope.wgsl` needs.
    pub fn rope(self, rope: &Rope) -> Self {
        self.param("pairs", rope.pairs).bind("angles", rope.table)
    }

    /// What `include/ring.wgsl` needs.
    pub fn ring(self, ring: &Ring) -> Self {
        self.param("ring_rows", ring.rows).param("ring_vectors", ring.row_bytes / 16)
    }

    /// What `include/pool.wgsl` needs, and the pool's layout.
    pub fn pool(self, pool: &Pool) -> Self {
        self.row_format(&pool.format)
            .param("page_shift", pool.page_rows.ilog2())
            .param("table_stride", pool.table_stride)
            .bind("table", pool.table)
            .bind("pool", pool.buffer)
    }

    pub fn row_format(mut self, format: &RowFormat) -> Self {
        self.kernel.constants.extend(format.constants());
        self.choice("encoding", format.encoding)
    }

    pub fn norm(self, norm: &Norm) -> Self {
        self.float("norm_eps", norm.eps).bind("norm", norm.weight)
    }
}
