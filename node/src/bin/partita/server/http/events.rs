//! A reply as server-sent events.

use std::time::Duration;

use futures::{Stream, stream::unfold};
use tokio::time::timeout;

use crate::server::openai::Reply;

/// Well under the time after which clients and proxies take silence for a fault.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

pub(super) fn of(reply: Reply) -> impl Stream<Item = String> + Send {
    unfold(Some(reply), |reply| async {
        let mut reply = reply?;
        Some(match timeout(KEEP_ALIVE, reply.next_chunk()).await {
            Ok(Ok(Some(chunk))) => (format!("data: {chunk}\n\n"), Some(reply)),
            Ok(Ok(None)) => ("data: [DONE]\n\n".into(), None),
            Ok(Err(error)) => (format!("data: {}\n\n", error.body()), None),
            Err(_silence) => (": keep-alive\n\n".into(), Some(reply)),
        })
    })
}
