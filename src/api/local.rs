//! OpenAI's two generating routes for a caller in this process, which takes the results as values.

use std::sync::Arc;

use serde_json::Value;

use super::{
    Service,
    call::{Action, Call},
    choice::{Choice, News},
    error::{ApiError, Kind},
    field::Field,
    openai,
    submission::Running,
};

#[derive(Clone, Copy)]
pub enum Route {
    Chat,
    Completions,
}

/// The one choice of an admitted request. Dropping it cancels the request.
pub struct LocalReply(Running);

impl LocalReply {
    /// Reads `body` as the route would, and waits for its admission.
    pub async fn start(service: Arc<Service>, route: Route, body: Value) -> Result<Self, ApiError> {
        let handler = match route {
            Route::Chat => openai::chat,
            Route::Completions => openai::completions,
        };
        let reader = service.clone();
        let read = move || {
            let (service, body) = (&*reader, Field::root(&body));
            handler(&Call::local(service, "", body))
        };
        let unreadable = || ApiError::new(Kind::Internal, "The request could not be read.");
        let action = tokio::task::spawn_blocking(read).await.map_err(|_| unreadable())??;
        let Action::Run(submission) = action else { return Err(unreadable()) };
        Running::admit(&service, &Arc::default(), submission.tasks, true).await.map(Self)
    }

    /// Waits for the next event. Do not call it again after an error, or once the choice has its
    /// `finish`.
    pub async fn next(&mut self) -> Result<(&Choice, News), ApiError> {
        let index = self.0.next().await?;
        let choice = &mut self.0.choices[index];
        let news = choice.take_news();
        Ok((choice, news))
    }
}
