//! A kernel's one argument: a C struct, filled in field by field before any address is known.
//!
//! Each [`Field`] here mirrors a struct in `cuda/include`. A kernel asserts its argument's size.

use super::driver::Address;
use super::weights::Packed;
use crate::backend::Result;
use crate::ops::{Batch, BufferId, Matrix, Norm, Over, Pool, Ring, Rope, ScoreTile, Tensor};

/// A place on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pointer {
    Null,
    Buffer(BufferId),
    Matrix(u32),
    /// An offset into memory that holds nothing from one op to the next.
    Scratch(u64),
    /// Words that are 0 between launches.
    Counters,
}

#[derive(Clone, Default)]
pub struct Args {
    bytes: Vec<u8>,
    pointers: Vec<(usize, Pointer)>,
}

/// Makes [`Args`] of the given fields, in order.
macro_rules! args {
    ($($field:expr),* $(,)?) => { $crate::backend::cuda::args::Args::default()$(.and($field))* };
}
pub(super) use args;

impl Args {
    pub fn and(mut self, field: impl Field) -> Self {
        field.append_to(&mut self);
        self
    }

    /// The struct's size. Every struct holds a pointer, and so is aligned to 8 bytes.
    pub fn bytes(&self) -> usize {
        self.bytes.len().next_multiple_of(8)
    }

    pub fn resolve(&self, address: impl Fn(Pointer) -> Result<Address>) -> Result<Vec<u8>> {
        let mut bytes = self.bytes.clone();
        bytes.resize(self.bytes(), 0);
        for &(offset, pointer) in &self.pointers {
            bytes[offset..][..8].copy_from_slice(&address(pointer)?.to_le_bytes());
        }
        Ok(bytes)
    }

    fn align(&mut self) {
        self.bytes.resize(self.bytes(), 0);
    }
}

pub trait Field {
    fn append_to(self, args: &mut Args);
}

impl Field for u32 {
    fn append_to(self, args: &mut Args) {
        args.bytes.extend(self.to_le_bytes());
    }
}

impl Field for u64 {
    fn append_to(self, args: &mut Args) {
        args.align();
        args.bytes.extend(self.to_le_bytes());
    }
}

impl Field for Pointer {
    fn append_to(self, args: &mut Args) {
        args.pointers.push((args.bytes(), self));
        0u64.append_to(args);
    }
}

/// A struct within the struct.
impl Field for Args {
    fn append_to(self, args: &mut Args) {
        args.align();
        let start = args.bytes.len();
        args.pointers.extend(self.pointers.iter().map(|&(at, pointer)| (start + at, pointer)));
        args.bytes.extend(self.bytes);
        args.align();
    }
}

/// Defines how a type is passed, in terms of another.
macro_rules! passed_as {
    ($($name:ident: $type:ty => $field:expr;)*) => {$(
        impl Field for $type {
            fn append_to(self, args: &mut Args) {
                let $name = self;
                $field.append_to(args);
            }
        }
    )*};
}

passed_as! {
    value: f32 => value.to_bits();
    flag: bool => u32::from(flag);
    over: Over => (over as u32);
    buffer: BufferId => Pointer::Buffer(buffer);
    buffer: Option<BufferId> => buffer.map_or(Pointer::Null, Pointer::Buffer);
    tensor: Tensor => tensor.buffer;
    batch: Batch => args![batch.buffer, batch.outputs_word];
    norm: Norm => args![norm.weight, norm.eps];
    rope: Rope => args![rope.table, rope.pairs];
    ring: Ring => args![ring.buffer, ring.rows, ring.row_bytes];
    pool: Pool => args![
        pool.buffer, pool.table, pool.table_stride, pool.page_rows.ilog2(), pool.format.bytes()
    ];
    pool: Option<Pool> => pool.map_or(args![0u64, 0u64, 0u32, 0u32, 0u32], |pool| args![pool]);
    tile: &ScoreTile => args![
        tile.scores, tile.rows.start, tile.rows.end, tile.ratio, tile.keep, tile.stride
    ];
    matrix: Matrix => {
        let (packed, shape) = (Packed(matrix.shape), matrix.shape);
        let data = Pointer::Matrix(matrix.id);
        args![data, packed.matrix_bytes(), packed.packing() as u32, shape.rows, shape.cols]
    };
}
