use std::{
    fmt,
    future::{Ready, ready},
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use pin_project_lite::pin_project;
use tokio::{runtime::Handle, time::timeout};

use crate::limit::Permit;

pin_project! {
    /// The future of a [`BloomGuardService`](crate::BloomGuardService).
    pub struct ResponseFuture<F, E> {
        #[pin]
        state: State<F, E>,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<F, E> {
        Ready { #[pin] response: Ready<Response> },
        Inner { #[pin] response: F },
        Boxed { response: BoxFuture<'static, Result<Response, E>> },
    }
}

impl<F, E> ResponseFuture<F, E> {
    pub(super) fn ready(response: Response) -> Self {
        Self { state: State::Ready { response: ready(response) } }
    }

    pub(super) fn inner(response: F) -> Self {
        Self { state: State::Inner { response } }
    }

    pub(super) fn boxed(
        response: impl Future<Output = Result<Response, E>> + Send + 'static,
    ) -> Self {
        Self { state: State::Boxed { response: Box::pin(response) } }
    }
}

impl<F, R, E> Future for ResponseFuture<F, E>
where
    F: Future<Output = Result<R, E>>,
    R: IntoResponse,
{
    type Output = Result<Response, E>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().state.project() {
            StateProjection::Ready { response } => response.poll(context).map(Ok),
            StateProjection::Inner { response } => response.poll(context).map_ok(R::into_response),
            StateProjection::Boxed { response } => response.as_mut().poll(context),
        }
    }
}

impl<F, E> fmt::Debug for ResponseFuture<F, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

/// Runs a handler under a permit. A client that hangs up does not stop the handler's query, so the
/// handler then goes on in a task of its own, and keeps the permit until it ends.
pub(super) async fn run_to_the_end<F>(handler: F, permit: Permit, at_most: Duration) -> F::Output
where
    F: Future + Send + 'static,
{
    let mut running = FinishOnDrop { rest: None, at_most };
    let (handler, _) = running.rest.insert((Box::pin(handler), permit));
    let output = handler.await;
    running.rest = None;
    output
}

struct FinishOnDrop<F: Future + Send + 'static> {
    rest: Option<(Pin<Box<F>>, Permit)>,
    at_most: Duration,
}

impl<F: Future + Send + 'static> Drop for FinishOnDrop<F> {
    fn drop(&mut self) {
        // A handler that panicked must not be polled again.
        if let Some((handler, permit)) = self.rest.take().filter(|_| !std::thread::panicking())
            && let Ok(runtime) = Handle::try_current()
        {
            let at_most = self.at_most;
            runtime.spawn(async move {
                timeout(at_most, handler).await.ok();
                drop(permit);
            });
        }
    }
}
