//! The hub's HTTP interface.

use std::{cell::Cell, ops::Range, sync::Arc, thread, time::Duration};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, de::DeserializeOwned};
use ureq::{
    Agent, Body,
    config::RedirectAuthHeaders,
    http::Response,
    tls::{RootCerts, TlsConfig},
};

use super::{
    HubError, Result, Settings,
    listing::{Listing, RemoteFile, is_hash},
};

/// Tries in a row that may bring nothing before a download is given up.
const TRIES: u32 = 4;

/// How long to wait after HTTP 429 that names no time.
const USUAL_WAIT: Duration = Duration::from_secs(5);

/// A server that asks for a longer wait is given up. The hub counts requests over five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// Pages of a listing. A page has a thousand files, and the hub allows a hundred thousand.
const MAX_PAGES: usize = 100;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'.')
    .remove(b'-')
    .remove(b'_');

pub(super) struct Client<'a> {
    agent: Agent,
    settings: &'a Settings,
    repo: &'a str,
    /// `None` once the hub has rejected it.
    token: Cell<Option<&'a str>>,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TreeEntry {
    r#type: String,
    path: String,
    oid: String,
    #[serde(default)]
    size: u64,
    lfs: Option<LargeFile>,
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

impl<'a> Client<'a> {
    pub(super) fn new(settings: &'a Settings, repo: &'a str) -> Result<Self> {
        #[allow(
            deprecated,
            reason = "the post-quantum provider, aws-lc, is much harder to build"
        )]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let timeout = Some(settings.timeout);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(settings.proxy.clone()?)
            .http_status_as_error(false)
            .user_agent(concat!("partita/", env!("CARGO_PKG_VERSION")))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_write(timeout)
            .timeout_per_read(timeout);
        Ok(Self {
            agent: config.build().into(),
            settings,
            repo,
            token: Cell::new(settings.token.as_deref()),
        })
    }

    pub(super) fn latest_commit(&self) -> Result<String> {
        let url = format!(
            "{}/api/models/{}/revision/main",
            self.settings.endpoint, self.repo
        );
        let (Revision { sha }, _) = self.get_json(&url)?;
        if is_hash(&sha) {
            Ok(sha)
        } else {
            Err(HubError::bad_answer(&url, "it names no commit"))
        }
    }

    pub(super) fn listing(&self, commit: &str) -> Result<Listing> {
        let url = format!(
            "{}/api/models/{}/tree/{commit}",
            self.settings.endpoint, self.repo
        );
        let (mut entries, mut query) = (Vec::new(), "recursive=true".to_owned());
        for _ in 0..MAX_PAGES {
            let (page, next): (Vec<TreeEntry>, _) = self.get_json(&format!("{url}?{query}"))?;
            entries.extend(page.into_iter().filter(|entry| entry.r#type == "file"));
            match next {
                Some(next) => query = next,
                None => return Ok(Listing::new(entries.into_iter().map(TreeEntry::into_file))),
            }
        }
        Err(HubError::bad_answer(
            &url,
            format!("the list of files is over {MAX_PAGES} pages"),
        ))
    }

    pub(super) fn file_url(&self, commit: &str, name: &str) -> String {
        let name = utf8_percent_encode(name, ESCAPED);
        format!(
            "{}/{}/resolve/{commit}/{name}",
            self.settings.endpoint, self.repo
        )
    }

    /// Asks for what is at `url`, or for a `range` of its bytes. A server may send all instead.
    pub(super) fn get(&self, url: &str, range: Option<&Range<u64>>) -> Result<Response<Body>> {
        let mut request = self.agent.get(url);
        if let Some(token) = self.token.get() {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if let Some(Range { start, end }) = range {
            request = request.header("Range", format!("bytes={start}-{}", end.saturating_sub(1)));
        }
        let response = request.call().map_err(|error| explain(url, error))?;
        match response.status().as_u16() {
            200..300 => Ok(response),
            // The hub rejects an expired token even for a public model.
            401 if self.token.take().is_some() => {
                tracing::warn!("the hub rejects the Hugging Face token; trying without it");
                self.get(url, range)
            }
            status @ (401 | 403 | 404) => Err(self.refused(status)),
            408 | 429 | 500.. => Err(busy(url, &response)),
            status => Err(HubError::bad_answer(url, format!("HTTP {status}"))),
        }
    }

    /// The answer, and the query that asks for its next page. Only the query of the server's link
    /// is used, so that the token goes to no other host.
    fn get_json<T: DeserializeOwned>(&self, url: &str) -> Result<(T, Option<String>)> {
        let attempt = || {
            let mut response = self.get(url, None)?;
            let next = header(&response, "link").split(',').find_map(|link| {
                let (target, relation) = link.split_once('>')?;
                relation
                    .contains("next")
                    .then_some(target.split_once('?')?.1.to_owned())
            });
            let body = response
                .body_mut()
                .read_to_vec()
                .map_err(|e| explain(url, e))?;
            let answer = serde_json::from_slice(&body).map_err(|problem| {
                HubError::bad_answer(url, format!("the answer is not a model hub's ({problem})"))
            })?;
            Ok((answer, next))
        };
        persist(attempt, || 0)
    }

    pub(super) fn refused(&self, status: u16) -> HubError {
        let endpoint = self.settings.endpoint.clone();
        HubError::Refused {
            endpoint,
            repo: self.repo.into(),
            status,
        }
    }
}

fn explain(url: &str, error: ureq::Error) -> HubError {
    use ureq::Error::{ConnectionFailed, Io, Protocol, Timeout};
    match error {
        Io(_) | Timeout(_) | Protocol(_) | ConnectionFailed => HubError::interrupted(url, error),
        _ => HubError::bad_answer(url, error),
    }
}

/// The error for a server that cannot answer now, with the wait that it asks for.
fn busy(url: &str, response: &Response<Body>) -> HubError {
    let status = response.status().as_u16();
    // The hub's own header is like `"api";r=0;t=55`.
    let reset = header(response, "ratelimit")
        .split(';')
        .find_map(|it| it.trim().strip_prefix("t="));
    let asked = [
        Some(header(response, "retry-after")),
        reset.filter(|_| status == 429),
    ];
    let asked = asked
        .into_iter()
        .flatten()
        .find_map(|it| it.trim().parse().ok());
    let wait = asked
        .map(Duration::from_secs)
        .or((status == 429).then_some(USUAL_WAIT));
    HubError::Network {
        url: url.into(),
        problem: match asked {
            Some(seconds) => format!("HTTP {status}, and the server asks to wait {seconds} s"),
            None => format!("HTTP {status}"),
        },
        retry_after: Some(wait.unwrap_or_default()).filter(|wait| *wait <= LONGEST_WAIT),
    }
}

impl TreeEntry {
    fn into_file(self) -> (String, RemoteFile) {
        let file = RemoteFile {
            size: self.size,
            blob_id: self.oid,
            lfs_size: self.lfs.as_ref().map(|_| self.size),
            lfs_sha256: self.lfs.map(|lfs| lfs.oid),
            xet_hash: self.xet_hash,
        };
        (self.path, file)
    }
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> &'a str {
    response
        .headers()
        .get(name)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default()
}

/// Tries again after passing faults, for as long as `achieved` keeps reaching new heights.
pub(super) fn persist<T>(
    mut attempt: impl FnMut() -> Result<T>,
    achieved: impl Fn() -> u64,
) -> Result<T> {
    let (mut best, mut failures) = (achieved(), 0);
    loop {
        let outcome = attempt();
        failures = if achieved() > best { 0 } else { failures + 1 };
        best = best.max(achieved());
        let wait = match &outcome {
            Err(HubError::Network {
                retry_after: Some(wait),
                ..
            }) if failures < TRIES => *wait,
            _ => return outcome,
        };
        if !wait.is_zero() {
            tracing::warn!("the hub is busy; trying again in {} s", wait.as_secs());
        }
        thread::sleep(wait.max(Duration::from_millis(50 * 3u64.pow(failures))));
    }
}
