//! The safetensors files of a folder: one, or those that an index names.

use std::{collections::BTreeSet, path::Path};

use safetensors::tensor::Metadata;

use super::{
    faulty,
    file::DataFile,
    json::{self, MAX_JSON_BYTES},
    tensor::{Tensor, Tensors},
};
use crate::error::Result;

pub(super) fn read(folder: &Path) -> Result<Tensors> {
    let [single, index] =
        ["model.safetensors", "model.safetensors.index.json"].map(|name| folder.join(name));
    let mut tensors = Tensors::new();
    if single.exists() {
        read_header(&single, &mut tensors)?;
    } else if index.exists() {
        for name in indexed_files(&index)? {
            read_header(&folder.join(name), &mut tensors)?;
        }
    } else {
        let problem = "there is neither model.safetensors nor model.safetensors.index.json \
                       beside config.json; without them only random weights can be used";
        return Err(faulty(folder, problem));
    }
    Ok(tensors)
}

fn indexed_files(index: &Path) -> Result<BTreeSet<String>> {
    let values = json::read(index)?;
    let map = values.get("weight_map").and_then(|map| map.as_object());
    let files = map
        .ok_or_else(|| faulty(index, "it has no weight_map"))?
        .values()
        .map(|value| {
            let name = value
                .as_str()
                .filter(|name| Path::new(name).file_name() == Some(name.as_ref()));
            name.map(str::to_owned).ok_or_else(|| {
                faulty(
                    index,
                    format!("{value} is not the name of a file beside it"),
                )
            })
        });
    files.collect()
}

fn read_header(path: &Path, tensors: &mut Tensors) -> Result<()> {
    let file = DataFile::open(path)?;
    let mut prefix = [0; 8];
    file.read_at(0, &mut prefix)?;
    file.refuse_pointer(prefix)?;
    let length = u64::from_le_bytes(prefix);
    if length > MAX_JSON_BYTES {
        return Err(file.fault("it is not a safetensors file"));
    }
    file.expect(8, length, "its header")?;
    let mut header = vec![0; length as usize];
    file.read_at(8, &mut header)?;
    let metadata: Metadata = serde_json::from_slice(&header)
        .map_err(|error| file.fault(format!("its safetensors header is damaged: {error}")))?;
    file.expect(8 + length, metadata.data_len() as u64, "its tensors")?;
    for (name, info) in metadata.tensors() {
        let kind = format!("{:?}", info.dtype);
        let tensor = Tensor {
            file: file.clone(),
            offset: 8 + length + info.data_offsets.0 as u64,
            shape: info.shape.clone(),
            format: kind.parse().map_err(|_| kind),
        };
        tensor.insert(name, tensors)?;
    }
    Ok(())
}
