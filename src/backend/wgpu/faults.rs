//! Turns wgpu's errors, which would otherwise be panics, into [`DeviceError`]s.
//!
//! An error caught by [`scoped`] fails one call. Any other, and the loss of the device, means that
//! queued work may not have run: it fails every result awaited and every later call.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use futures_channel::oneshot;
use futures_util::FutureExt;

use crate::backend::{DeviceError, Pending, Result};

#[derive(Default)]
pub struct Faults(Mutex<State>);

#[derive(Default)]
struct State {
    first: Option<DeviceError>,
    /// A lost device may never call back, so what is awaited is failed from here.
    awaited: Vec<Weak<dyn Fail>>,
}

impl Faults {
    pub fn watch(device: &wgpu::Device) -> Arc<Self> {
        let faults = Arc::new(Self::default());
        let (on_error, on_loss) = (faults.clone(), faults.clone());
        device.on_uncaptured_error(Arc::new(move |error| on_error.report(describe(&error))));
        device.set_device_lost_callback(move |reason, message| {
            on_loss.report(DeviceError(format!("the GPU was lost ({reason:?}) {message}")));
        });
        faults
    }

    pub fn check(&self) -> Result<()> {
        lock(&self.0).first.clone().map_or(Ok(()), Err)
    }

    pub fn report(&self, error: DeviceError) {
        let mut state = lock(&self.0);
        let first = state.first.get_or_insert(error).clone();
        for promise in state.awaited.drain(..).filter_map(|promise| promise.upgrade()) {
            promise.fail(first.clone());
        }
    }

    /// A result that the first fault will fail, unless it has been delivered by then.
    pub fn promise<T: Send + 'static>(&self) -> (Arc<Promise<T>>, Pending<T>) {
        let (sender, pending) = Pending::channel();
        let promise = Arc::new(Promise(Mutex::new(Some(sender))));
        let mut state = lock(&self.0);
        if let Some(error) = &state.first {
            promise.fail(error.clone());
        }
        state.awaited.retain(|promise| promise.strong_count() > 0);
        state.awaited.push(Arc::<Promise<T>>::downgrade(&promise));
        (promise, pending)
    }
}

pub struct Promise<T>(Mutex<Option<oneshot::Sender<Result<T>>>>);

impl<T> Promise<T> {
    /// Only the first result counts.
    pub fn deliver(&self, result: Result<T>) {
        if let Some(sender) = lock(&self.0).take() {
            // Nobody need be waiting.
            let _ = sender.send(result);
        }
    }
}

trait Fail: Send + Sync {
    fn fail(&self, error: DeviceError);
}

impl<T: Send> Fail for Promise<T> {
    fn fail(&self, error: DeviceError) {
        self.deliver(Err(error));
    }
}

/// Creates something, and returns the error that this raised, if any. A browser reports errors too
/// late for that: there they are left to [`Faults`].
pub fn scoped<T>(device: &wgpu::Device, create: impl FnOnce() -> T) -> Result<T> {
    use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
    if cfg!(target_arch = "wasm32") {
        return Ok(create());
    }
    let scopes = [Validation, Internal, OutOfMemory].map(|filter| device.push_error_scope(filter));
    let created = create();
    let errors: Vec<_> =
        scopes.into_iter().rev().filter_map(|scope| scope.pop().now_or_never()?).collect();
    errors.first().map_or(Ok(created), |error| Err(describe(error)))
}

fn describe(error: &wgpu::Error) -> DeviceError {
    DeviceError(match error {
        wgpu::Error::OutOfMemory { .. } => "the GPU is out of memory".into(),
        other => format!("wgpu: {}", other.to_string().trim()),
    })
}

/// No holder leaves the state half changed, so a poisoned lock is still good.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
