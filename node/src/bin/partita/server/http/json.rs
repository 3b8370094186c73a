//! A response of JSON.

use axum::{
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};

/// A value, or its text: large replies are written off the network's thread, and come as that.
pub(super) struct Json<T>(pub T);

impl<T: ToString> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, "application/json")], self.0.to_string()).into_response()
    }
}
