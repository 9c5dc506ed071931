//! The hub's HTTP protocol for one model: list it, describe a file, read a file from an offset.
//!
//! Redirects are followed here and not by ureq, because a large file is described by the headers of
//! the redirect itself, and because the token may go only to the hub's own scheme, host and port.

use std::collections::BTreeSet;
use std::io::Read;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::http::{Method, Request, StatusCode, Uri};
use ureq::{Agent, Body};

use super::cache::is_commit;
use super::settings::Settings;

type Response = ureq::http::Response<Body>;

const MAX_REDIRECTS: usize = 10;
/// With a backoff that doubles from a second, these attempts outlast an outage of four minutes.
const MAX_RETRIES: u32 = 8;
/// The hub's rate limits have windows of five minutes.
const MAX_PAUSE: Duration = Duration::from_secs(600);
const SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
const PATH: &AsciiSet = &SEGMENT.remove(b'/');

#[derive(Debug, thiserror::Error)]
pub enum HubError {
    /// No proper answer came. Asking again later may work.
    #[error("{0}")]
    Unreachable(String),
    /// The answer was to ask again later, perhaps after a given time.
    #[error("{0}")]
    Busy(String, Option<Duration>),
    /// The model is gated, private or gone, or the token is no longer valid.
    #[error("{0}")]
    Denied(String),
    /// Asking again would get the same answer.
    #[error("{0}")]
    Refused(String),
}

impl HubError {
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Busy(..))
    }
}

pub struct Listing {
    pub commit: String,
    pub files: BTreeSet<String>,
}

pub struct RemoteFile {
    pub name: String,
    pub commit: String,
    /// Names the content, and is safe as a file name. For a large file it is the SHA-256.
    pub etag: String,
    pub bytes: u64,
}

pub struct Client<'a> {
    agent: Agent,
    settings: &'a Settings,
    repo: &'a str,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, repo: &'a str) -> Self {
        let config = Agent::config_builder()
            .tls_config(crate::https::tls_config().build())
            .user_agent(concat!("weir/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0);
        Self { agent: config.build().new_agent(), settings, repo }
    }

    pub fn repo(&self) -> &str {
        self.repo
    }

    pub fn settings(&self) -> &Settings {
        self.settings
    }

    pub fn list(&self, revision: &str) -> Result<Listing, HubError> {
        #[derive(Deserialize)]
        struct Model {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let (endpoint, repo) = (&self.settings.endpoint, self.repo);
        let url = format!(
            "{endpoint}/api/models/{repo}/revision/{}",
            utf8_percent_encode(revision, SEGMENT)
        );
        let response = self.call(Method::GET, url, 0, self.settings.metadata_timeout)?;
        let mut response = self.accept(response, &format!("{repo} at revision {revision:?}"))?;
        let body = response.body_mut().read_to_vec().map_err(|error| self.unreachable(&error))?;
        // A captive portal answers like this, so it counts as having no network.
        let model =
            serde_json::from_slice::<Model>(&body).ok().filter(|model| is_commit(&model.sha));
        let model =
            model.ok_or_else(|| self.unreachable(&"its answer does not describe a model"))?;
        Ok(Listing {
            commit: model.sha,
            files: model.siblings.into_iter().map(|file| file.rfilename).collect(),
        })
    }

    pub fn describe(&self, commit: &str, name: &str) -> Result<RemoteFile, HubError> {
        let response = self.call(
            Method::HEAD,
            self.file_url(commit, name),
            0,
            self.settings.metadata_timeout,
        )?;
        let response = self.accept(response, &format!("{name} of {}", self.repo))?;
        let either = |linked, plain| header(&response, linked).or_else(|| header(&response, plain));
        let etag = either("x-linked-etag", "etag")
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"'))
            .filter(|etag| {
                !etag.is_empty()
                    && etag.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
            });
        let bytes = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
        let (Some(etag), Some(bytes)) = (etag, bytes) else {
            return Err(HubError::Refused(format!(
                "the hub gave no usable ETag and size for {name} of {}",
                self.repo
            )));
        };
        Ok(RemoteFile {
            name: name.to_owned(),
            commit: commit.to_owned(),
            etag: etag.to_owned(),
            bytes,
        })
    }

    /// The file from `offset` on, and where that really starts: at 0 if the server ignores ranges.
    pub fn read(
        &self,
        file: &RemoteFile,
        offset: u64,
    ) -> Result<(u64, impl Read + use<>), HubError> {
        let url = self.file_url(&file.commit, &file.name);
        let response = self.call(Method::GET, url, offset, self.settings.download_timeout)?;
        let response = self.accept(response, &format!("{} of {}", file.name, self.repo))?;
        let resumed = response.status() == StatusCode::PARTIAL_CONTENT;
        let range = header(&response, "content-range").unwrap_or_default();
        if resumed && !range.starts_with(&format!("bytes {offset}-")) {
            return Err(HubError::Refused(format!(
                "the hub sent {range:?} of {} for byte {offset} on",
                file.name
            )));
        }
        Ok((if resumed { offset } else { 0 }, response.into_body().into_reader()))
    }

    /// Repeats `attempt` for a while if it fails with an error that [is
    /// transient](HubError::is_transient).
    pub fn retry<T>(&self, attempt: impl FnMut() -> anyhow::Result<T>) -> anyhow::Result<T> {
        self.retry_if(HubError::is_transient, attempt)
    }

    pub fn retry_if<T>(
        &self,
        is_worth_it: impl Fn(&HubError) -> bool,
        mut attempt: impl FnMut() -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        for retries in 0..MAX_RETRIES {
            let result = attempt();
            let error = result.as_ref().err().and_then(|error| error.downcast_ref::<HubError>());
            let Some(error) = error.filter(|&error| is_worth_it(error)) else { return result };
            let asked = if let HubError::Busy(_, asked) = error { *asked } else { None };
            let pause = Duration::from_secs(1 << retries).max(asked.unwrap_or_default());
            let pause = pause.min(MAX_PAUSE);
            tracing::warn!("{error}; trying again in {pause:?}");
            (self.settings.sleep)(pause);
        }
        attempt()
    }

    fn file_url(&self, commit: &str, name: &str) -> String {
        format!(
            "{}/{}/resolve/{commit}/{}",
            self.settings.endpoint,
            self.repo,
            utf8_percent_encode(name, PATH)
        )
    }

    fn call(
        &self,
        method: Method,
        mut url: String,
        offset: u64,
        timeout: Duration,
    ) -> Result<Response, HubError> {
        for _ in 0..MAX_REDIRECTS {
            let response = self
                .send(&method, &url, offset, timeout)
                .map_err(|error| self.unreachable(&error))?;
            // The hub has allowed the download, so this is a signed link that has expired or failed.
            if response.status() == StatusCode::FORBIDDEN
                && let Some(store) = origin(&url).filter(|_| !self.is_hub(&url))
            {
                let message =
                    format!("{store}, to which the hub redirects, answered 403 Forbidden");
                return Err(HubError::Busy(message, None));
            }
            if !response.status().is_redirection()
                || method == Method::HEAD && describes_linked_file(&response)
            {
                return Ok(response);
            }
            let location = header(&response, "location")
                .ok_or_else(|| self.unreachable(&"a redirect to nowhere"))?;
            url = match origin(&url) {
                Some(origin) if location.starts_with('/') => format!("{origin}{location}"),
                _ => location.to_owned(),
            };
        }
        Err(self.unreachable(&"too many redirects"))
    }

    fn is_hub(&self, url: &str) -> bool {
        origin(url).is_some_and(|to| Some(to) == origin(&self.settings.endpoint))
    }

    fn send(
        &self,
        method: &Method,
        url: &str,
        offset: u64,
        timeout: Duration,
    ) -> Result<Response, ureq::Error> {
        let mut request = Request::builder().method(method).uri(url);
        if let Some(token) = &self.settings.token
            && self.is_hub(url)
        {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        let timeout = Some(timeout);
        let request = self.agent.configure_request(request.body(())?);
        self.agent.run(
            request
                .timeout_resolve(timeout)
                .timeout_connect(timeout)
                .timeout_per_read(timeout)
                .build(),
        )
    }

    /// Turns an error status into a line that says what to do. `what` was asked for.
    fn accept(&self, response: Response, what: &str) -> Result<Response, HubError> {
        let (endpoint, repo, status) = (&self.settings.endpoint, self.repo, response.status());
        let token_advice = match self.settings.token {
            Some(_) => "use a token that has access to it",
            None => "set HF_TOKEN",
        };
        Err(match (status.as_u16(), header(&response, "x-error-code")) {
            (..=399, _) => return Ok(response),
            (408 | 429 | 500.., _) => HubError::Busy(
                format!("cannot reach {endpoint} (it answered {status})"),
                requested_pause(&response),
            ),
            (_, Some("GatedRepo")) => HubError::Denied(format!(
                "{repo} is gated: accept its terms at {endpoint}/{repo}, and {token_advice}"
            )),
            (_, Some("RevisionNotFound" | "EntryNotFound")) => {
                HubError::Refused(format!("{endpoint} does not have {what}"))
            }
            (401 | 403 | 404, _) => HubError::Denied(format!(
                "there is no folder {repo}, and {endpoint} answered {status} for {what}; \
                 check the name, or {token_advice} if the model is private"
            )),
            _ => HubError::Refused(format!("{endpoint} answered {status} for {what}")),
        })
    }

    fn unreachable(&self, cause: &dyn std::fmt::Display) -> HubError {
        HubError::Unreachable(format!("cannot reach {} ({cause})", self.settings.endpoint))
    }
}

/// The seconds in `Retry-After`, or those until a rate limit that was exceeded resets. The hub gives
/// the latter as `t` in a header like `RateLimit: "resolvers";r=0;t=240`, on its other answers too.
fn requested_pause(response: &Response) -> Option<Duration> {
    let is_limited = response.status() == StatusCode::TOO_MANY_REQUESTS;
    let limit = header(response, "ratelimit").filter(|_| is_limited).unwrap_or_default();
    let resets = limit.split([';', ',']).filter_map(|field| field.trim().strip_prefix("t="));
    let seconds =
        resets.chain(header(response, "retry-after")).flat_map(|text| text.parse::<u32>());
    // One more, since the seconds may have been rounded down.
    seconds.max().map(|seconds| Duration::from_secs(u64::from(seconds) + 1))
}

fn describes_linked_file(response: &Response) -> bool {
    ["x-linked-etag", "x-linked-size"].iter().all(|name| header(response, name).is_some())
}

fn header<'r>(response: &'r Response, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// A URL's scheme, host and port.
fn origin(url: &str) -> Option<String> {
    let url: Uri = url.parse().ok()?;
    Some(format!("{}://{}", url.scheme()?, url.authority()?))
}
