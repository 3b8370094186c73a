//! The table that says where a GGUF file's tensors lie.

use super::Cursor;
use crate::{
    checkpoint::tensor::{Tensor, Tensors},
    error::{Error, Result},
    weights::Format,
};

const MAX_AXES: u32 = 4;
/// GGUF's tensor types in the order of their numbers; a dash is one that was withdrawn.
const TYPES: &str = "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K \
    IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 \
    Q4_0_4_4 Q4_0_4_8 Q4_0_8_8 TQ1_0 TQ2_0 - - - MXFP4 NVFP4 Q1_0 Q2_0 F8_E4M3";

struct Entry {
    name: String,
    shape: Vec<usize>,
    format: Result<Format, String>,
    offset: u64,
    length: u64,
}

/// Adds a file's `count` tensors to `tensors`.
pub(super) fn read(
    mut cursor: Cursor,
    count: usize,
    alignment: Option<i64>,
    tensors: &mut Tensors,
) -> Result<()> {
    let file = cursor.file;
    let alignment = u32::try_from(alignment.unwrap_or(32))
        .ok()
        .filter(|x| x.is_power_of_two());
    let alignment = alignment
        .ok_or_else(|| file.fault("its alignment is no power of two"))?
        .into();
    let mut entries = (0..count)
        .map(|_| entry(&mut cursor))
        .collect::<Result<Vec<_>>>()?;
    entries.sort_by_key(|entry| entry.offset);
    let start = cursor.position.next_multiple_of(alignment);
    let mut end = start;
    for Entry {
        name,
        shape,
        format,
        offset,
        length,
    } in entries
    {
        let offset = start.saturating_add(offset);
        file.expect(offset, length, &format!("tensor {name}"))?;
        // Tensors lie end to end, so this also finds a damaged type, shape or offset.
        if offset != end.next_multiple_of(alignment) {
            let problem = "does not start where the one before it ends: the header is damaged";
            return Err(file.fault(format!("tensor {name} {problem}")));
        }
        end = offset + length;
        Tensor {
            file: file.clone(),
            offset,
            shape,
            format,
        }
        .insert(name, tensors)?;
    }
    Ok(())
}

fn entry(cursor: &mut Cursor) -> Result<Entry> {
    let file = cursor.file;
    let name = format!("{:.200}", cursor.string()?.escape_debug().to_string());
    let axes = cursor.u32()?;
    if axes > MAX_AXES {
        return Err(file.fault(format!(
            "tensor {name} has {axes} axes; {MAX_AXES} is the most"
        )));
    }
    let axis = |_| {
        cursor
            .u64()
            .map(|axis| usize::try_from(axis).unwrap_or(usize::MAX))
    };
    let mut shape = (0..axes).map(axis).collect::<Result<Vec<_>>>()?;
    shape.reverse();
    let number = cursor.u32()?;
    let kind = TYPES
        .split(' ')
        .nth(number as usize)
        .filter(|kind| *kind != "-");
    let kind = kind.map_or(format!("number {number}"), str::to_owned);
    let format = kind.parse::<Format>().map_err(|_| kind.clone());
    let (block, block_bytes) = match (&format, kind.as_str()) {
        (Ok(format), _) => (format.block_values(), format.bytes(format.block_values())),
        // No device multiplies by these two tables.
        (_, "I32") if name.ends_with("tid2eid.weight") => (1, 4),
        (_, "F8_E4M3") if name == "per_layer_token_embd.weight" => (1, 1),
        _ => {
            return Err(Error::Unsupported(format!(
                "{}: tensor {name} is in format {kind}, but Partita supports only {:?}; \
                 choose another quantisation of the model, such as Q4_K_M",
                file.path.display(),
                Format::ALL
            )));
        }
    };
    if !shape.last().unwrap_or(&1).is_multiple_of(block) {
        return Err(file.fault(format!(
            "tensor {name} is {kind}, which cannot be {shape:?}"
        )));
    }
    let values = shape
        .iter()
        .fold(1, |all: u64, &axis| all.saturating_mul(axis as u64));
    let length = (values / block as u64).saturating_mul(block_bytes as u64);
    Ok(Entry {
        name,
        shape,
        format,
        offset: cursor.u64()?,
        length,
    })
}
