//! `partita init`

use std::{
    fs::File,
    io::{ErrorKind, Write},
    path::{Path, PathBuf},
};

use clap::Args;
use miette::{IntoDiagnostic, Result, miette};
use serde_json::json;

use super::output;

const TEMPLATE: &str = include_str!("init.toml");
const OWN_RANK: &str = "[[rank]]\nname = \"here\"\n";

#[derive(Args)]
pub(super) struct Init {
    /// The cluster file to write; one that exists is kept
    #[arg(default_value = "cluster.toml")]
    file: PathBuf,
    /// Where to write the keys; keys that exist are kept [default: ~/.config/partita/keys.pem]
    #[arg(long, value_name = "FILE")]
    keys: Option<PathBuf>,
    /// Print what was written as JSON
    #[arg(long)]
    json: bool,
}

impl Init {
    pub(super) fn execute(self) -> Result<()> {
        let chosen = self
            .keys
            .map(std::path::absolute)
            .transpose()
            .into_diagnostic()?;
        // TOML reads a JSON string alike.
        let line = chosen
            .as_ref()
            .map(|path| format!("keys = {}\n", json!(path.to_string_lossy())));
        let keys = chosen
            .map_or_else(partita::default_keys, Ok)
            .into_diagnostic()?;
        let new_keys = partita::create_keys(&keys).into_diagnostic()?;
        let new_file = create(
            &self.file,
            &(line.unwrap_or_default() + &template(&partita::numa_nodes())),
        )?;
        let (file, keys) = (self.file.to_string_lossy(), keys.to_string_lossy());
        if self.json {
            return output::json(
                &json!({ "file": file, "file_is_new": new_file, "keys": keys, "keys_are_new": new_keys }),
            );
        }
        let verb = |new| if new { "wrote" } else { "kept the existing" };
        output::line(&format!(
            "{} cluster file {file}\n{} keys {keys}\n\
             List your machines in the file, and copy the keys to each that runs `partita rank --listen`.\n\
             Then try: partita doctor --cluster {file}",
            verb(new_file),
            verb(new_keys)
        ))
    }
}

/// A machine with several NUMA nodes gets a rank for each, since each reads its own memory fastest.
fn template(numa_nodes: &[usize]) -> String {
    if numa_nodes.len() < 2 {
        return TEMPLATE.into();
    }
    let rank = |node: &usize| format!("[[rank]]\nname = \"here-{node}\"\nnuma = {node}\n");
    TEMPLATE.replace(
        OWN_RANK,
        &Vec::from_iter(numa_nodes.iter().map(rank)).join("\n"),
    )
}

/// Says `false` if the file exists.
fn create(path: &Path, text: &str) -> Result<bool> {
    match File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes())) {
        Ok(()) => Ok(true),
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists && path.is_file() => Ok(false),
        Err(cause) => Err(miette!("cannot write {}: {cause}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_numa_node_gets_a_rank() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (nodes, expected) in [(&[0][..], &[None][..]), (&[0, 2], &[Some(0), Some(2)])] {
            std::fs::write(&file, super::template(nodes)).unwrap();
            let ranks = partita::Cluster::from_file(&file).unwrap().ranks;
            assert_eq!(
                Vec::from_iter(ranks.iter().map(|it| it.options.numa)),
                expected
            );
        }
    }
}
