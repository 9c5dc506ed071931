//! What a route's handler is given, and what it returns.

use futures_util::future::BoxFuture;
use serde::Serialize;
use warp::reply::Response;

use super::{Service, error::ApiError, field::Field, reply, submission::Submission};

/// A request that has passed the guards.
pub struct Call<'a> {
    pub service: &'a Service,
    pub method: &'a str,
    pub path: &'a str,
    /// An empty object if there is none.
    pub body: Field<'a>,
    pub query: &'a [(String, String)],
    /// Tells conversations, or else keys, apart.
    pub client: u64,
}

pub enum Action {
    Reply(Response),
    Run(Submission),
    /// A reply that waits for running requests, other processes or the disk.
    Later(BoxFuture<'static, Result<Response, ApiError>>),
}

impl Action {
    pub fn json(body: impl Serialize) -> Result<Self, ApiError> {
        Ok(Self::Reply(reply::json(&body)))
    }
}

impl Call<'_> {
    pub fn query(&self, name: &str) -> Option<&str> {
        self.query.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }
}
