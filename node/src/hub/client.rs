//! The hub's HTTP interface.

use std::{sync::Arc, thread, time::Duration};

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
    pub(super) fn new(settings: &'a Settings, repo: &'a str) -> Self {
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
            .user_agent(concat!("partita/", env!("CARGO_PKG_VERSION")))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_write(timeout)
            .timeout_per_read(timeout);
        Self {
            agent: config.build().into(),
            settings,
            repo,
        }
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

    /// Asks for what is at `url` from byte `start` on. A server may send all of it instead.
    pub(super) fn get(&self, url: &str, start: u64) -> Result<Response<Body>> {
        let mut request = self.agent.get(url);
        if let Some(token) = &self.settings.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if start > 0 {
            request = request.header("Range", format!("bytes={start}-"));
        }
        request.call().map_err(|error| self.explain(url, error))
    }

    /// The answer, and the query that asks for its next page. Only the query of the server's link
    /// is used, so that the token goes to no other host.
    fn get_json<T: DeserializeOwned>(&self, url: &str) -> Result<(T, Option<String>)> {
        let attempt = || {
            let mut response = self.get(url, 0)?;
            let next = header(&response, "link").split(',').find_map(|link| {
                let (target, relation) = link.split_once('>')?;
                relation
                    .contains("next")
                    .then_some(target.split_once('?')?.1.to_owned())
            });
            let body = response
                .body_mut()
                .read_to_vec()
                .map_err(|e| self.explain(url, e))?;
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

    fn explain(&self, url: &str, error: ureq::Error) -> HubError {
        use ureq::Error::{ConnectionFailed, Io, Protocol, StatusCode, Timeout};
        match error {
            StatusCode(status @ (401 | 403 | 404)) => self.refused(status),
            StatusCode(408 | 429 | 500..) | Io(_) | Timeout(_) | Protocol(_) | ConnectionFailed => {
                HubError::interrupted(url, error)
            }
            _ => HubError::bad_answer(url, error),
        }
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
        if failures == TRIES || !matches!(outcome, Err(HubError::Network { passing: true, .. })) {
            return outcome;
        }
        thread::sleep(Duration::from_millis(50 * 3u64.pow(failures)));
    }
}
