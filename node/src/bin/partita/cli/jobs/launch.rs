//! `partita launch`

use std::{num::NonZero, path::PathBuf};

use clap::Args;
use miette::{Report, Result, bail};
use partita::Job;

use super::{batch::BatchFlags, serve::ServeFlags, served::ServedFlags};
use crate::cli::load::Load;

#[derive(Args)]
#[command(mut_arg("cluster", |flag| flag.hide(true)))]
pub(in crate::cli) struct Launch {
    /// A cluster file with a job table; flags win over it
    #[arg(conflicts_with_all = ["cluster", "ranks", "shares"])]
    file: PathBuf,
    #[command(flatten)]
    serve: ServeFlags,
    #[command(flatten)]
    batch: BatchFlags,
    #[command(flatten)]
    served: ServedFlags,
    #[command(flatten)]
    load: Load,
}

impl Launch {
    pub(in crate::cli) async fn execute(self) -> Result<()> {
        let Self {
            file,
            mut serve,
            mut batch,
            served,
            load,
        } = self;
        let cluster = Load::cluster_file(&file)?;
        let load = load.with_cluster(file.clone());
        match cluster.job().cloned() {
            Some(Job::Serve {
                listen, api_key, ..
            }) => {
                serve.listen = serve.listen.or(listen);
                serve.api_key = serve.api_key.or(api_key);
                serve.serve(served, &load).await
            }
            Some(Job::Batch {
                input,
                output,
                concurrency,
                shard,
                ..
            }) => {
                let shard = shard.map(|shard| shard.parse()).transpose();
                batch.shard = batch.shard.or(shard.map_err(Report::msg::<String>)?);
                batch.concurrency = batch.concurrency.or(concurrency.and_then(NonZero::new));
                batch.work(&input, &output, served, &load).await
            }
            _ => bail!(
                "{} has no [job] to launch; add one, or give the file to a command as --cluster",
                file.display()
            ),
        }
    }
}
