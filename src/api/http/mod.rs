//! Takes a request from the socket to its route: connections, guards, the body, and dispatch.

mod accept;
mod body;
mod guards;
mod upgrade;

use std::sync::{Arc, OnceLock};

use futures_util::{Stream, StreamExt, TryStreamExt};
use hyper::upgrade::OnUpgrade;
use tokio::sync::Semaphore;
use warp::{
    Buf, Filter,
    http::{HeaderMap, HeaderValue, Method, header::ALLOW},
    path::FullPath,
    reply::Response,
};

pub use self::guards::Guards;
#[cfg(test)]
pub use self::guards::Key;
use self::{
    body::Body,
    upgrade::{LinkHandler, Remote},
};
use super::{
    Service,
    call::{Action, Call},
    error::{ApiError, Kind, Shape},
    field::Field,
    json,
    routes::{self, Access, Route},
    sglang::pairing,
    submission::Submission,
};

/// Answers 503 until it is given a [`Service`], so it can listen while the model loads.
pub struct Server {
    guards: Guards,
    service: OnceLock<Arc<Service>>,
    link_handler: OnceLock<Arc<LinkHandler>>,
    /// One permit for each KiB of the request bodies that may be held at once.
    body_budget: Arc<Semaphore>,
}

struct Head {
    method: Method,
    path: FullPath,
    query: Vec<(String, String)>,
    headers: HeaderMap,
    upgrade: Option<OnUpgrade>,
    remote: Remote,
}

impl Server {
    pub fn new(guards: Guards) -> Arc<Self> {
        let body_budget = Arc::new(body::budget(&guards));
        Arc::new(Self {
            guards,
            service: OnceLock::new(),
            link_handler: OnceLock::new(),
            body_budget,
        })
    }

    pub fn start_serving(&self, service: impl Into<Arc<Service>>) {
        assert!(self.service.set(service.into()).is_ok(), "a server has one service");
    }

    fn service(&self) -> Result<&Arc<Service>, ApiError> {
        let loading = || ApiError::new(Kind::Unavailable, "The model is still loading.");
        self.service.get().ok_or_else(loading)
    }

    fn filter(
        self: Arc<Self>,
    ) -> impl Filter<Extract = (Response,), Error = warp::Rejection> + Clone + Send + 'static {
        warp::method()
            .and(warp::path::full())
            .and(warp::query())
            .and(warp::header::headers_cloned())
            .and(warp::ext::optional())
            .and(warp::ext::get())
            .map(|method, path, query, headers, upgrade, remote| Head {
                method,
                path,
                query,
                headers,
                upgrade,
                remote,
            })
            .and(warp::body::stream().map(into_body))
            .then(move |head, body| self.clone().answer(head, body))
    }

    async fn answer(self: Arc<Self>, head: Head, mut body: Body) -> Response {
        let route = routes::find(head.path.as_str());
        let mut response = self.dispatch(route, &head, &mut body).await.unwrap_or_else(|error| {
            body::discard(body);
            let mut response = error.response(route.map_or(Shape::Chat, |route| route.shape));
            if let Some(route) = route.filter(|_| error.kind == Kind::WrongMethod) {
                let methods = HeaderValue::from_str(&route.methods.join(", "));
                response.headers_mut().extend(methods.map(|methods| (ALLOW, methods)));
            }
            response
        });
        self.guards.add_cors_headers(&head.headers, response.headers_mut());
        if let (Some(route), Some(service)) = (route, self.service.get())
            && route.access != Access::Open
            && let Some(method) = route.methods.iter().find(|&&method| method == head.method)
        {
            service.recorder.answered(route.paths[0], method, response.status().as_u16());
        }
        response
    }

    async fn dispatch(
        &self,
        route: Option<&'static Route>,
        head: &Head,
        body: &mut Body,
    ) -> Result<Response, ApiError> {
        if let Some(connection) = &head.upgrade
            && upgrade::is_asked(head.path.as_str(), &head.headers)
        {
            return self.upgrade(connection.clone(), head.remote);
        }
        let missing = "There is no such route. /openapi.json lists them all.";
        let route = route.ok_or_else(|| ApiError::new(Kind::NotFound, missing))?;
        self.guards.check_origin(route.access, &head.headers)?;
        if head.method == Method::OPTIONS {
            return Ok(Response::default());
        }
        let method = if head.method == Method::HEAD { &Method::GET } else { &head.method };
        if !route.methods.contains(&method.as_str()) {
            let message = format!("This route takes {}.", route.methods.join(" or "));
            return Err(ApiError::new(Kind::WrongMethod, message));
        }
        self.guards.check_key(route.access, &head.headers)?;
        let service = self.service()?;

        let (query, client) = (head.query.clone(), guards::client(&head.headers));
        let (verb, path) = (method.clone(), head.path.as_str().to_owned());
        let handle = move |service: &Service, bytes: &[u8]| {
            let json = json::parse(bytes)?;
            let (method, body) = (verb.as_str(), Field::root(&json.object));
            let (path, query) = (path.as_str(), query.as_slice());
            handle(route, &Call { service, method, path, body, query, client, key_name: "" })
        };
        let (action, throttles) = if method == Method::GET {
            handle(service, &[])?
        } else {
            let held = body::read(body, &head.headers, &self.guards, &self.body_budget).await?;
            let service = service.clone();
            // Parsing and tokenising a long prompt takes a second, which no stream should wait for.
            let handled = tokio::task::spawn_blocking(move || handle(&service, held.bytes())).await;
            handled
                .map_err(|_| ApiError::new(Kind::Internal, "The request could not be read."))??
        };
        match action {
            Action::Reply(response) => Ok(response),
            Action::Run(submission) => Ok(run(submission, service, route.shape, throttles).await),
            Action::Later(response) => response.await,
        }
    }
}

/// What the route makes of `call`, and whether overload is to be a 429.
fn handle(route: &Route, call: &Call) -> Result<(Action, bool), ApiError> {
    let throttles = call.service.settings.throttles.unwrap_or(pairing::is_paired(call));
    let action = match pairing::is_prefill_copy(call) {
        true => Action::json(serde_json::json!({})),
        false => (route.handler)(call),
    };
    Ok((action.map_err(|error| error.throttled_if(throttles))?, throttles))
}

/// The reply names its request in the headers that the SDKs read, also if that failed.
async fn run(submission: Submission, service: &Service, shape: Shape, throttles: bool) -> Response {
    let name = HeaderValue::from_str(&submission.tasks[0].request.id);
    let failure = |error: ApiError| error.throttled_if(throttles).response(shape);
    let mut response = submission.run(service).await.unwrap_or_else(failure);
    if let Ok(name) = name {
        response.headers_mut().insert("x-request-id", name.clone());
        response.headers_mut().insert("request-id", name);
    }
    response
}

fn into_body(chunks: impl Stream<Item = Result<impl Buf, warp::Error>> + Send + 'static) -> Body {
    chunks.map_ok(|mut chunk| chunk.copy_to_bytes(chunk.remaining())).fuse().boxed()
}
