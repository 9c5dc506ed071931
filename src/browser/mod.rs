//! The engine in a web page's worker: what `web-demo` calls. See `docs/guide/install.md`.
//!
//! It stands where `cli`, `api` and `worker` stand natively, over the same scheduler, model and
//! shaders. Structured values cross to JavaScript as JSON text.

mod driver;
mod kernels;
mod model;

use std::{fmt::Display, time::Duration};

use wasm_bindgen::prelude::*;

use crate::backend::{self, Device, wgpu::Adapters};

#[wasm_bindgen]
extern "C" {
    #[wasm_bindgen(js_namespace = performance, js_name = now)]
    fn milliseconds() -> f64;

    #[wasm_bindgen(js_name = reportError)]
    fn report_error(error: JsValue);
}

/// A panic leaves its promise unsettled, so the page is told through the worker's error event.
#[wasm_bindgen(start)]
fn report_panics() {
    std::panic::set_hook(Box::new(|panic| report_error(thrown(panic).into())));
}

fn now() -> Duration {
    Duration::from_secs_f64(milliseconds() / 1e3)
}

async fn open_device() -> backend::Result<Device> {
    Ok(backend::wgpu::open(1, backend::Options::default(), Adapters::Any).await?.remove(0))
}

/// An exception with the error's whole chain of causes.
fn thrown(error: impl Display) -> JsError {
    JsError::new(&format!("{error:#}"))
}
