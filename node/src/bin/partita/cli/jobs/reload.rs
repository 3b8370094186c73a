//! SIGHUP: reading the cluster file again.

use std::convert::Infallible;

use miette::{IntoDiagnostic, miette};
use partita::Coordinator;

use crate::cli::{load::Load, signals::Hangups, terminal};

pub(super) async fn reload_at_each(
    mut hangups: Hangups,
    coordinator: &Coordinator,
    load: &Load,
) -> Infallible {
    loop {
        hangups.next().await;
        let reloaded = match load.cluster() {
            Ok(Some(cluster)) => coordinator.reload(cluster).await.into_diagnostic(),
            Ok(None) => Err(miette!("there is no cluster file to read again")),
            Err(report) => Err(report),
        };
        match reloaded {
            Ok(()) => tracing::info!("read the cluster file again"),
            Err(report) => {
                tracing::warn!("the cluster stays as it is: {report}");
                if report.labels().is_some() {
                    terminal::report(&report);
                }
            }
        }
    }
}
