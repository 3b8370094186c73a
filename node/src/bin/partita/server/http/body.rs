//! Reading bodies, within one bound on the memory of all that are waiting.

use std::{
    error::Error,
    iter::successors,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use axum::{extract::Request, http::StatusCode};
use futures::StreamExt;
use tower_http::timeout::TimeoutError;

use crate::server::{
    api::json::{self, MAX_REQUEST_BYTES},
    error::{ApiError, Result},
};

/// A body that is refused is still read this far: most clients see no reply until it is sent.
pub(super) const MAX_READ_BYTES: usize = 4 * MAX_REQUEST_BYTES;

/// For the bodies that are being read or are waiting, and then for what their requests keep.
const BUDGET_BYTES: usize = 256 << 20;

/// No more than a connection's own buffers. It is not counted, so that large requests never keep
/// a small one out.
const FREE_BYTES: usize = 256 << 10;

/// The bytes that are reserved.
pub(super) struct Budget(Arc<AtomicUsize>);

/// One request's part of the budget, until it is dropped.
pub(super) struct Reservation {
    total: Arc<AtomicUsize>,
    own: usize,
}

impl Budget {
    pub(super) fn new() -> Self {
        Self(Arc::default())
    }

    pub(super) fn reserve(&self) -> Reservation {
        Reservation {
            total: self.0.clone(),
            own: 0,
        }
    }
}

impl Reservation {
    pub(super) fn resize(&mut self, bytes: usize) -> Result<()> {
        // A request that is alone always fits, or its client would try again for ever.
        let wanted = bytes.saturating_sub(FREE_BYTES).min(BUDGET_BYTES);
        let fitting =
            |total: usize| Some(total - self.own + wanted).filter(|&new| new <= BUDGET_BYTES);
        if self.total.fetch_update(Relaxed, Relaxed, fitting).is_err() {
            let message = "too many large requests are in progress; try again later";
            return Err(ApiError::new(
                StatusCode::TOO_MANY_REQUESTS,
                "queue_full",
                message,
            ));
        }
        self.own = wanted;
        Ok(())
    }

    pub(super) async fn read(&mut self, request: Request) -> Result<Vec<u8>> {
        let mut chunks = request.into_body().into_data_stream();
        let mut body = Ok(Vec::new());
        while let Some(chunk) = chunks.next().await {
            let chunk = match chunk {
                Ok(chunk) => chunk,
                Err(cause) => return body.and(Err(unreadable(&cause))),
            };
            body = body.and_then(|body| self.append(body, &chunk));
            if body.is_err() {
                self.resize(0)?;
            }
        }
        body
    }

    fn append(&mut self, mut body: Vec<u8>, chunk: &[u8]) -> Result<Vec<u8>> {
        json::check_length(body.len() + chunk.len())?;
        self.resize(body.len() + chunk.len())?;
        body.extend_from_slice(chunk);
        Ok(body)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.total.fetch_sub(self.own, Relaxed);
    }
}

fn unreadable(error: &(dyn Error + 'static)) -> ApiError {
    if successors(Some(error), |&error| error.source()).any(<dyn Error>::is::<TimeoutError>) {
        let message = "the request's body stopped short";
        return ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", message);
    }
    ApiError::bad_request(error.to_string())
}

#[test]
fn a_full_budget_refuses_only_large_requests_and_only_for_a_while() {
    let budget = Budget::new();
    let (mut first, mut second) = (budget.reserve(), budget.reserve());
    first.resize(BUDGET_BYTES + FREE_BYTES).unwrap();
    assert!(second.resize(FREE_BYTES).is_ok());
    assert!(second.resize(FREE_BYTES + 1).is_err());
    drop(first);
    assert!(second.resize(2 * BUDGET_BYTES).is_ok());
}
