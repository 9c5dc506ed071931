//! The observability routes: metrics, its live state, its records, and usage.

use std::sync::Arc;

use futures_util::FutureExt;
use percent_encoding::percent_decode_str;
use serde_json::json;
use tokio::{sync::Semaphore, task::spawn_blocking};
use warp::{Reply, http::header::CONTENT_TYPE, reply::Response};

use super::{
    call::{Action, Call},
    error::{ApiError, Kind},
    reply,
};
use crate::{
    doctor::{Timeline, Usage, examine},
    router::Router,
    telemetry::{
        MAX_LIVE_SECONDS, Recorder, Window,
        record::{self, Run},
    },
};

/// Reading records takes memory and a core, so such requests run one at a time.
static READING: Semaphore = Semaphore::const_new(1);
/// Likewise, and apart from those, since every user may ask for usage.
static COUNTING: Semaphore = Semaphore::const_new(1);

/// The process that answers.
struct Source {
    recorder: Arc<Recorder>,
    router: Option<Arc<Router>>,
}

impl Source {
    fn of(call: &Call) -> Self {
        Self { recorder: call.service.recorder.clone(), router: call.service.router.clone() }
    }

    /// Answers with what `examine` makes of the records in `window`.
    async fn examine(
        self,
        window: Window,
        examine: impl FnOnce(Vec<Run>) -> Result<Response, ApiError> + Send + 'static,
    ) -> Result<Response, ApiError> {
        let _turn = READING.acquire().await;
        let runs = match self.router {
            Some(router) => router.records(&window).await,
            None => spawn_blocking(move || self.recorder.records(&window)).await.map_err(failed)?,
        };
        let runs = runs.map_err(failed)?;
        spawn_blocking(|| examine(runs)).await.map_err(failed)?
    }
}

fn failed(error: impl std::fmt::Display) -> ApiError {
    ApiError::new(Kind::Unavailable, format!("The records cannot be read: {error}."))
}

fn later(
    response: impl Future<Output = Result<Response, ApiError>> + Send + 'static,
) -> Result<Action, ApiError> {
    Ok(Action::Later(response.boxed()))
}

fn window(call: &Call) -> Result<Window, ApiError> {
    Window::parse(record::now(), call.query("since"), call.query("until"))
        .map_err(|why| ApiError::new(Kind::Invalid, why))
}

pub fn metrics(call: &Call) -> Result<Action, ApiError> {
    let Source { recorder, router } = Source::of(call);
    later(async move {
        let text = match router {
            Some(router) => router.metrics().await,
            None => recorder.render_metrics(&[]),
        };
        let format = "text/plain; version=0.0.4; charset=utf-8";
        Ok(warp::reply::with_header(text, CONTENT_TYPE, format).into_response())
    })
}

pub fn live(call: &Call) -> Result<Action, ApiError> {
    let seconds = call.query("seconds").map_or(Some(60), |seconds| seconds.parse().ok());
    let seconds = seconds.filter(|seconds| (1..=MAX_LIVE_SECONDS).contains(seconds));
    let seconds = seconds
        .ok_or_else(|| ApiError::invalid("seconds", format!("must be 1 to {MAX_LIVE_SECONDS}")))?;
    let Source { recorder, router } = Source::of(call);
    later(async move {
        let mut processes = vec![recorder.live(seconds)];
        if let Some(router) = router {
            processes.extend(router.workers_live(seconds).await);
        }
        Ok(reply::json(
            &json!({"version": crate::telemetry::JSON_VERSION, "now": record::now(), "processes": processes}),
        ))
    })
}

pub fn doctor(call: &Call) -> Result<Action, ApiError> {
    let window = window(call)?;
    let report = Source::of(call)
        .examine(window.clone(), move |runs| Ok(reply::json(&json!(examine(runs, &window)))));
    later(report)
}

/// Only the process that answered a client counts its usage, so a router asks no worker.
pub fn usage(call: &Call) -> Result<Action, ApiError> {
    let (mut window, is_up_to_now) = (window(call)?, call.query("until").is_none());
    let (recorder, only) = (call.service.recorder.clone(), call.confined_to().map(String::from));
    later(async move {
        let turn = COUNTING.acquire().await;
        let count = move || {
            let (_turn, folder) = (turn, recorder.flushed_folder()?);
            if is_up_to_now {
                window.until = record::now();
            }
            Usage::read(&[folder], Some(recorder.instance()), &window, only.as_deref())
        };
        Ok(reply::json(&spawn_blocking(count).await.map_err(failed)?.map_err(failed)?))
    })
}

pub fn request(call: &Call) -> Result<Action, ApiError> {
    let id = call.path.strip_prefix("/observe/requests/").unwrap_or_default();
    let id = percent_decode_str(id).decode_utf8_lossy().into_owned();
    let window = Window { request: Some(id.clone()), ..window(call)? };
    later(Source::of(call).examine(window, move |runs| {
        let missing = "No request of this id is recorded in the window. `since` widens it.";
        let timeline = Timeline::of(&id, runs).ok_or(ApiError::new(Kind::NotFound, missing))?;
        Ok(reply::json(&json!(timeline)))
    }))
}
