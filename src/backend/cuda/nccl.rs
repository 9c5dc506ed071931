//! Collectives between the ranks of one process, through NCCL.
//!
//! It is loaded here and not through cudarc, which does not look for `libnccl.so.2`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUdevice, CUstream};
use libloading::Library;

use super::driver::{Address, Stream};
use super::library::{self, function};
use super::nvrtc::install_command;
use crate::backend::{DeviceError, Result};
use crate::ops::Dtype;

type Comm = *mut c_void;
type InitAll = unsafe extern "C" fn(*mut Comm, c_int, *const CUdevice) -> c_int;

const SUM: c_int = 0;

struct Nccl {
    all_reduce:
        unsafe extern "C" fn(Address, Address, usize, c_int, c_int, Comm, CUstream) -> c_int,
    all_gather: unsafe extern "C" fn(Address, Address, usize, c_int, Comm, CUstream) -> c_int,
    abort: unsafe extern "C" fn(Comm) -> c_int,
    error_text: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Nccl {
    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for any code.
        let reason = unsafe { CStr::from_ptr((self.error_text)(status)) }.to_string_lossy();
        Err(DeviceError(format!("NCCL failed: {reason} (NCCL_DEBUG=WARN shows more)")))
    }
}

/// One rank's end of a group.
pub struct Communicator {
    nccl: Arc<Nccl>,
    raw: Comm,
}

// SAFETY: NCCL lets one thread at a time use a communicator, and this one is not `Sync`.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Joins the cards into a group, in rank order.
    pub fn group(cards: &[CUdevice], driver_version: u32) -> Result<Vec<Self>> {
        let (library, _) = library::find(&["libnccl.so.2".into()]).ok_or_else(|| {
            DeviceError(format!(
                "NCCL (libnccl.so.2) is missing, and more than one card needs it; \
                 install it with `{}`",
                install_command(driver_version)
            ))
        })?;
        // NCCL's own threads outlive its communicators, so it is never unloaded.
        let library: &Library = Box::leak(Box::new(library));
        let mut comms = vec![null_mut(); cards.len()];
        // SAFETY: the types are those of nccl.h, and both lists have an item for each rank.
        let nccl = unsafe {
            let nccl = Nccl {
                all_reduce: function(library, "ncclAllReduce")?,
                all_gather: function(library, "ncclAllGather")?,
                abort: function(library, "ncclCommAbort")?,
                error_text: function(library, "ncclGetErrorString")?,
            };
            let init = function::<InitAll>(library, "ncclCommInitAll")?;
            nccl.check(init(comms.as_mut_ptr(), cards.len() as c_int, cards.as_ptr()))?;
            Arc::new(nccl)
        };
        Ok(comms.into_iter().map(|raw| Self { nccl: nccl.clone(), raw }).collect())
    }

    /// Queues a sum over ranks, in place.
    pub fn all_reduce(
        &self,
        stream: &Stream,
        at: Address,
        values: u64,
        dtype: Dtype,
    ) -> Result<()> {
        let (count, dtype) = (values as usize, code_of(dtype));
        // SAFETY: the communicator and the stream are alive, and no host memory is involved.
        let status =
            unsafe { (self.nccl.all_reduce)(at, at, count, dtype, SUM, self.raw, stream.raw()) };
        self.nccl.check(status)
    }

    /// Queues a copy of every rank's `values` values, end to end.
    pub fn all_gather(
        &self,
        stream: &Stream,
        [from, to]: [Address; 2],
        values: u64,
        dtype: Dtype,
    ) -> Result<()> {
        let (count, dtype) = (values as usize, code_of(dtype));
        // SAFETY: as in `all_reduce`.
        let status =
            unsafe { (self.nccl.all_gather)(from, to, count, dtype, self.raw, stream.raw()) };
        self.nccl.check(status)
    }
}

impl Drop for Communicator {
    /// Aborting, unlike destroying, does not wait for a rank that has failed.
    fn drop(&mut self) {
        // SAFETY: the communicator is alive, and is not used again.
        unsafe { (self.nccl.abort)(self.raw) };
    }
}

fn code_of(dtype: Dtype) -> c_int {
    match dtype {
        Dtype::F32 => 7,
        Dtype::Bf16 => 9,
    }
}
