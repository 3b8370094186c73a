//! The environment variables that huggingface_hub reads.

use std::{ffi::OsString, fs, path::PathBuf, time::Duration};

use ureq::Proxy;

use super::{HubError, Result, proxy};

pub(super) struct Settings {
    pub(super) endpoint: String,
    pub(super) cache: PathBuf,
    pub(super) token: Option<String>,
    pub(super) offline: bool,
    /// A fault here matters only once a request is made.
    pub(super) proxy: Result<Option<Proxy>, proxy::BadProxy>,
    /// The longest silence of the server before a request is tried again.
    pub(super) timeout: Duration,
}

impl Settings {
    pub(super) fn from_variables(
        variable: impl Fn(&str) -> Option<OsString>,
        home: Option<PathBuf>,
    ) -> Result<Self> {
        let set = |name| variable(name).filter(|value| !value.is_empty());
        let text = |name| set(name).map(|value| value.to_string_lossy().trim().to_owned());
        let path = |name| {
            let path = PathBuf::from(set(name)?);
            Some(match (path.strip_prefix("~"), &home) {
                (Ok(rest), Some(home)) => home.join(rest),
                _ => path,
            })
        };

        let caches = path("XDG_CACHE_HOME").or_else(|| Some(home.as_ref()?.join(".cache")));
        let root = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let under_root = |name| Some(root.as_ref()?.join(name));
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        let token = text("HF_TOKEN").or_else(|| {
            let file = path("HF_TOKEN_PATH").or_else(|| under_root("token"))?;
            Some(fs::read_to_string(file).ok()?.trim().to_owned())
        });
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let offline = text("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse::<u32>().ok());
        Ok(Self {
            proxy: proxy::choose(&endpoint, text),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: cache
                .or_else(|| under_root("hub"))
                .ok_or(HubError::NoHome)?,
            token: token.filter(|token| !token.is_empty()),
            offline: matches!(offline.as_str(), "1" | "on" | "yes" | "true"),
            timeout: Duration::from_secs(seconds.filter(|&s| s > 0).unwrap_or(15).into()),
        })
    }
}
