//! Watches NVIDIA GPUs through NVML, which is loaded at run time. Its calls can take seconds, or
//! never return when a GPU is faulty, so they have a thread to themselves.

use std::{sync::Weak, thread, time::Duration};

use nvml_wrapper::{
    Device, Nvml,
    bitmasks::device::ThrottleReasons,
    enum_wrappers::device::{EccCounter, MemoryError, TemperatureSensor},
    error::NvmlError,
};

use super::{
    Recorder,
    record::{Gpu, GpuReading},
};

const POLL_EVERY: Duration = Duration::from_secs(1);
/// A busy GPU is often at its power limit, so that reason is not here.
const THROTTLES: [(ThrottleReasons, &str); 4] = [
    (ThrottleReasons::HW_SLOWDOWN, "hardware_slowdown"),
    (ThrottleReasons::HW_THERMAL_SLOWDOWN, "hardware_thermal"),
    (ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN, "power_brake"),
    (ThrottleReasons::SW_THERMAL_SLOWDOWN, "software_thermal"),
];

/// Watches until the recorder has been dropped.
pub fn watch(recorder: Weak<Recorder>, gpus: Vec<Gpu>) {
    if gpus.is_empty() {
        return;
    }
    let watch = move || {
        if let Err(error) = poll(&recorder, &gpus) {
            tracing::warn!("Xid, ECC and throttling will not be recorded: NVML: {error}");
        }
    };
    if let Err(error) = thread::Builder::new().name("weir-nvml".into()).spawn(watch) {
        tracing::warn!("cannot watch the GPUs: {error}");
    }
}

fn poll(recorder: &Weak<Recorder>, gpus: &[Gpu]) -> Result<(), NvmlError> {
    let nvml = Nvml::init()?;
    // NVML numbers GPUs differently from CUDA, and ignores CUDA_VISIBLE_DEVICES.
    let devices = gpus.iter().map(|gpu| nvml.device_by_uuid(gpu.uuid.as_str()));
    let devices: Vec<_> = devices.collect::<Result<_, _>>()?;
    let xids = xid::Listener::new(&nvml, &devices);
    let xids = xids.inspect_err(|error| tracing::warn!("Xid errors will not be recorded: {error}"));
    while let Some(recorder) = recorder.upgrade() {
        let readings = devices.iter().map(read).collect();
        recorder.state().meter.state.gpus = readings;
        match &xids {
            Ok(listener) => listener.listen(&recorder, &devices, gpus),
            Err(_) => thread::sleep(POLL_EVERY),
        }
    }
    Ok(())
}

/// A GPU need not support every query.
fn read(device: &Device) -> GpuReading {
    let temperature = device.temperature(TemperatureSensor::Gpu);
    let reasons = device.current_throttle_reasons().unwrap_or(ThrottleReasons::empty());
    let throttles = THROTTLES.into_iter().filter(|(reason, _)| reasons.contains(*reason));
    let ecc_errors = device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile);
    GpuReading {
        is_lost: matches!(temperature, Err(NvmlError::GpuLost)),
        temperature_c: temperature.ok(),
        power_w: device.power_usage().ok().map(|milliwatts| milliwatts / 1000),
        used_bytes: device.memory_info().ok().map(|memory| memory.used),
        ecc_errors: ecc_errors.unwrap_or(0),
        throttled: throttles.map(|(_, name)| name.into()).collect(),
    }
}

#[cfg(target_os = "linux")]
mod xid {
    use nvml_wrapper::{EventSet, bitmasks::event::EventTypes, enums::event::XidError};

    use super::*;
    use crate::telemetry::record::{Event, Xid};

    /// A GPU that is failing can raise Xid errors without end.
    const PAUSE: Duration = Duration::from_millis(20);

    pub struct Listener<'a>(EventSet<'a>);

    impl<'a> Listener<'a> {
        pub fn new(nvml: &'a Nvml, devices: &[Device<'a>]) -> Result<Self, NvmlError> {
            let set = devices.iter().try_fold(nvml.create_event_set()?, |set, device| {
                device.register_events(EventTypes::CRITICAL_XID_ERROR, set).map_err(|e| e.error)
            });
            set.map(Self)
        }

        /// Records the next error as soon as it comes, since the process may not outlive it by much.
        pub fn listen(&self, recorder: &Recorder, devices: &[Device], gpus: &[Gpu]) {
            let event = match self.0.wait(POLL_EVERY.as_millis() as u32) {
                Ok(event) => event,
                Err(NvmlError::Timeout) => return,
                Err(_) => return thread::sleep(POLL_EVERY),
            };
            // SAFETY: the handles are only compared. A lost GPU no longer reports its UUID.
            let rank = devices.iter().position(|d| unsafe { d.handle() == event.device.handle() });
            let uuid = rank.map(|rank| gpus[rank].uuid.clone()).unwrap_or_default();
            let code = if let Some(XidError::Value(code)) = event.event_data { code } else { 0 };
            tracing::error!(uuid, "the NVIDIA driver reports Xid {code}");
            recorder.metrics.xid_errors.inc();
            recorder.note(Event::Xid(Xid { uuid, code }));
            thread::sleep(PAUSE);
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod xid {
    use super::*;

    pub enum Listener {}

    impl Listener {
        pub fn new(_: &Nvml, _: &[Device]) -> Result<Self, NvmlError> {
            Err(NvmlError::NotSupported)
        }

        pub fn listen(&self, _: &Recorder, _: &[Device], _: &[Gpu]) {}
    }
}
