//! The flags that change how `serve` and `batch` present a model.

use std::{fs, path::PathBuf};

use clap::Args;
use miette::{Result, ensure, miette};

use crate::server::api::Overrides;

#[derive(Args)]
#[command(next_help_heading = "The served model")]
pub(super) struct ServedFlags {
    /// What replies and /v1/models call the model [default: what --model says]
    #[arg(long, value_name = "NAME")]
    served_name: Option<String>,
    /// A Jinja file to use instead of the model's own chat template
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
}

impl ServedFlags {
    pub(super) fn read(self) -> Result<Overrides> {
        let name = self.served_name;
        ensure!(
            name.as_deref() != Some(""),
            "--served-name is empty; give one or leave it out"
        );
        let read = |path: PathBuf| {
            fs::read_to_string(&path)
                .map_err(|cause| miette!("cannot read {}: {cause}", path.display()))
        };
        let chat_template = self.chat_template.map(read).transpose()?;
        Ok(Overrides {
            name,
            chat_template,
        })
    }
}
