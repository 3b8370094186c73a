//! Where Partita keeps things unless it is told otherwise.

use std::{
    env,
    path::{Path, PathBuf},
};

pub(super) fn cache() -> Option<PathBuf> {
    standard("XDG_CACHE_HOME", ".cache")
}

pub(super) fn settings() -> Option<PathBuf> {
    standard("XDG_CONFIG_HOME", ".config")
}

fn standard(variable: &str, under_home: &str) -> Option<PathBuf> {
    let set = env::var_os(variable)
        .filter(|folder| !folder.is_empty())
        .map(PathBuf::from);
    Some(
        set.or_else(|| Some(env::home_dir()?.join(under_home)))?
            .join("partita"),
    )
}

/// `path` with a leading `~` replaced by this machine's home folder.
pub(super) fn expand(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}
