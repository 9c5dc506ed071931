//! Who may call, from where, and within what limits.

use std::time::Duration;

use warp::http::{HeaderMap, HeaderValue, header};

use crate::api::{
    error::{ApiError, Kind},
    routes::Access,
};
use crate::config::{HttpConfig, Secret};

/// Headers by which agents name a conversation, the narrowest first.
const CONVERSATION_HEADERS: [&str; 6] = [
    "x-gateway-inference-fairness-id",
    "x-claude-code-session-id",
    "x-session-affinity",
    "x-session-id",
    "session-id",
    "session_id",
];

#[derive(Clone)]
pub struct Guards {
    pub api_key: Option<Key>,
    /// Opens every route. Where it is set, the other key does not open the operator's routes.
    pub admin_key: Option<Key>,
    /// Origins whose pages may call the API, or `*`.
    pub cors_origins: Vec<String>,
    pub max_body_bytes: usize,
    pub max_connections: usize,
    /// Also how long an idle connection is kept.
    pub header_timeout: Duration,
    pub body_timeout: Duration,
    /// How long a client may take none of its response.
    pub write_timeout: Duration,
}

/// A secret, held as its hash: it cannot be printed, and hashes compare in constant time.
#[derive(Clone, PartialEq, Eq)]
pub struct Key(blake3::Hash);

impl Key {
    pub fn new(secret: impl AsRef<[u8]>) -> Self {
        Self(blake3::hash(secret.as_ref()))
    }
}

impl Default for Guards {
    fn default() -> Self {
        Self::new(&HttpConfig::default())
    }
}

impl Guards {
    pub fn new(http: &HttpConfig) -> Self {
        let key = |secret: &Secret| Key::new(secret.expose());
        Self {
            api_key: http.api_key.as_ref().map(key),
            admin_key: http.admin_api_key.as_ref().map(key),
            cors_origins: http.cors_allowed_origins.clone(),
            max_body_bytes: http.max_payload_size as usize,
            max_connections: http.max_connections as usize,
            header_timeout: http.header_timeout,
            body_timeout: http.body_timeout,
            write_timeout: http.write_timeout,
        }
    }

    pub(super) fn check_key(&self, access: Access, headers: &HeaderMap) -> Result<(), ApiError> {
        let needed = match access {
            Access::Open => None,
            Access::User => self.api_key.as_ref(),
            Access::Admin => self.admin_key.as_ref().or(self.api_key.as_ref()),
        };
        let Some(needed) = needed else { return Ok(()) };
        if offered_keys(headers).any(|key| key == *needed || Some(&key) == self.admin_key.as_ref())
        {
            return Ok(());
        }
        let which =
            if Some(needed) == self.admin_key.as_ref() { "admin API key" } else { "API key" };
        let message =
            format!("Send the {which} as `Authorization: Bearer KEY` or `x-api-key: KEY`.");
        Err(ApiError::new(Kind::Unauthorized, message))
    }

    /// Withholding CORS headers only hides the reply from a foreign page. Its request must not run
    /// either, or any site could use a server on its visitor's loopback.
    pub(super) fn check_origin(&self, access: Access, headers: &HeaderMap) -> Result<(), ApiError> {
        let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        let foreign = match text("origin") {
            Some(origin) => origin.split_once("://").map(|(_, host)| host) != text("host"),
            // A link or an image sends no origin, and `GET /flush_cache` has an effect.
            None => access == Access::Admin && text("sec-fetch-site") == Some("cross-site"),
        };
        if foreign && self.allowed_origin(headers).is_none() {
            let message = "Pages of this origin may not call the API: see --cors-allowed-origins.";
            return Err(ApiError::new(Kind::Forbidden, message));
        }
        Ok(())
    }

    pub(super) fn add_cors_headers(&self, request: &HeaderMap, response: &mut HeaderMap) {
        let Some(origin) = self.allowed_origin(request) else { return };
        response.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        response.insert(header::VARY, HeaderValue::from_static("origin"));
        response.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
        response.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("*"));
        if let Some(asked) = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
            response.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, asked.clone());
        }
    }

    fn allowed_origin<'a>(&self, headers: &'a HeaderMap) -> Option<&'a HeaderValue> {
        headers.get(header::ORIGIN).filter(|origin| {
            let names =
                |allowed: &String| allowed == "*" || *origin == allowed.trim_end_matches('/');
            self.cors_origins.iter().any(names)
        })
    }
}

/// An opaque name for the sender: its key and its conversation, as far as it gives them.
pub fn client(headers: &HeaderMap) -> u64 {
    let mut hasher = blake3::Hasher::new();
    offered_keys(headers).for_each(|key| _ = hasher.update(key.0.as_bytes()));
    if let Some(conversation) = CONVERSATION_HEADERS.iter().find_map(|name| headers.get(*name)) {
        hasher.update(conversation.as_bytes());
    }
    let mut name = [0; 8];
    hasher.finalize_xof().fill(&mut name);
    u64::from_le_bytes(name)
}

fn offered_keys(headers: &HeaderMap) -> impl Iterator<Item = Key> {
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, secret) = value.as_bytes().split_at_checked("Bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"Bearer ").then_some(secret.trim_ascii())
    });
    bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes)).map(Key::new)
}
