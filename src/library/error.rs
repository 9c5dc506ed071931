//! Why a call into the library failed.

use std::time::Duration;

use crate::api::{ApiError, ErrorKind};

/// Why a model was not loaded or a request not answered. The messages are for people, and may
/// change in any release.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The config is wrong, or the model cannot be found or does not fit.
    #[error("{0}")]
    Load(String),
    /// The request is wrong, or too long for the context. Sending it again will not help.
    #[error("{0}")]
    Invalid(String),
    /// The worker is overloaded or shutting down.
    #[error("{message}")]
    #[non_exhaustive]
    Unavailable {
        /// The reason.
        message: String,
        /// For overload, when the request is likely to be admitted.
        retry_after: Option<Duration>,
    },
    /// The device or the worker has failed.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    pub(super) fn from_api(ApiError { kind, message, retry_after, .. }: ApiError) -> Self {
        match kind {
            ErrorKind::Unavailable | ErrorKind::Throttled => {
                Self::Unavailable { message, retry_after }
            }
            ErrorKind::Internal => Self::Failed(message),
            _ => Self::Invalid(message),
        }
    }
}
