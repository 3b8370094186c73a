//! GGUF: one file, or a split set.

mod cursor;
mod metadata;
mod table;

use std::path::{Path, PathBuf};

use cursor::Cursor;
pub(crate) use metadata::Metadata;

use super::{RemoteFiles, faulty, file::DataFile, tensor::Tensors, unreadable};
use crate::error::Result;

/// Each part stays open, and systems allow few open files. Published sets have up to 50.
const MAX_PARTS: i64 = 999;

/// Reads the headers of the file at `path` and of the parts that follow it, from disk or `remote`.
pub(super) fn read(path: &Path, remote: Option<&dyn RemoteFiles>) -> Result<(Metadata, Tensors)> {
    let mut tensors = Tensors::new();
    let mut read_part = |path: &Path| {
        let file;
        let (mut cursor, count) = if let Some(remote) = remote {
            let (length, reader) = remote.open(path).map_err(unreadable(path))?;
            file = DataFile::absent(path, length);
            Cursor::over(&file, reader)?
        } else {
            file = DataFile::open(path)?;
            Cursor::open(&file)?
        };
        let metadata = Metadata::parse(&mut cursor)?;
        table::read(
            cursor,
            count,
            metadata.integer("general.alignment"),
            &mut tensors,
        )?;
        let place = ["split.no", "split.count"].map(|key| metadata.integer(key).unwrap_or(0));
        Ok::<_, crate::Error>((metadata, place))
    };
    let (metadata, [index, count]) = read_part(path)?;
    if index != 0 {
        return Err(faulty(
            path,
            "it is not the first part of its split set; name the first",
        ));
    }
    for index in 1..count {
        let part = part_path(path, index, count)?;
        if read_part(&part)?.1 != [index, count] {
            return Err(faulty(
                &part,
                format!("it is not part {} of {count}", index + 1),
            ));
        }
    }
    match metadata.integer("split.tensors.count") {
        Some(total) if count > 1 && total != tensors.len() as i64 => {
            let problem = format!("its parts have {} tensors, not {total}", tensors.len());
            Err(faulty(path, problem))
        }
        _ => Ok((metadata, tensors)),
    }
}

/// Whether `path` is meant as a GGUF file. Ollama's have no extension.
pub(super) fn is_gguf(path: &Path) -> Result<bool> {
    if path
        .extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"))
    {
        return Ok(true);
    }
    let mut start = [0; 4];
    Ok(DataFile::open(path)?.read_at(0, &mut start).is_ok() && start == *cursor::MAGIC)
}

fn part_path(first: &Path, index: i64, count: i64) -> Result<PathBuf> {
    if count > MAX_PARTS {
        return Err(faulty(
            first,
            format!("a set has at most {MAX_PARTS} parts, not {count}"),
        ));
    }
    let ending = |index: i64| format!("-{:05}-of-{count:05}.gguf", index + 1);
    let stem = first
        .file_name()
        .and_then(|name| name.to_str()?.strip_suffix(&ending(0)));
    let stem = stem.ok_or_else(|| {
        faulty(
            first,
            format!(
                "it is one of {count} parts, so its name must end in {}",
                ending(0)
            ),
        )
    })?;
    Ok(first.with_file_name(format!("{stem}{}", ending(index))))
}
