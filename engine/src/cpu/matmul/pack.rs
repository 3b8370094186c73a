//! Reading matrices into strips, a few at a time, so that a model is in memory once.

use std::{
    sync::{Arc, Mutex},
    thread,
};

use bytemuck::Zeroable;
use memmap2::MmapMut;

use super::{
    Packed,
    float::Float,
    formats::codec,
    integer::{Column, Quantized},
};
use crate::{
    cpu::{
        simd::{CACHE_LINE, LINE, Line},
        tasks::{even_parts, take},
    },
    error::{Error, Result},
    sync::lock,
    weights::{Linear, Matrix},
};

/// Read at once: enough to repay a system call, and little enough to be packed from the cache.
const READ_BYTES: usize = 256 << 10;

/// Less than this for each thread does not repay starting it.
const THREAD_BYTES: usize = 2 << 20;

/// Packs all the matrices, in order, into one mapping.
///
/// It starts threads of its own, because the device's may be computing.
pub(in crate::cpu) fn pack<'a>(
    linears: impl Iterator<Item = &'a Linear> + Clone,
    threads: usize,
) -> Result<Vec<Packed>> {
    let bytes = linears.clone().map(|linear| room(&linear.weight)).sum();
    let mut memory = map(bytes)?;

    let mut rest = &mut memory[..];
    let mut tasks = Vec::new();
    for Linear { weight, .. } in linears.clone() {
        let (mut memory, size) = (take(&mut rest, room(weight)), strip_bytes(weight));
        for strips in even_parts(0..weight.rows().div_ceil(LINE), READ_BYTES.div_ceil(size)) {
            let rows = weight.slice_rows(strips.start * LINE..weight.rows().min(strips.end * LINE));
            tasks.push((rows, take(&mut memory, strips.len() * size)));
        }
    }
    // Threads that write side by side would wait for each other's huge pages to be cleared.
    let threads = threads.min(bytes.div_ceil(THREAD_BYTES)).max(1);
    let run_length = tasks.len().div_ceil(4 * threads).max(1);
    let runs = Mutex::new(tasks.chunks_mut(run_length));
    let work = || {
        let mut tasks = std::iter::from_fn(|| lock(&runs).next()).flatten();
        tasks.try_for_each(|(rows, memory)| fill(rows, memory))
    };
    thread::scope(|scope| {
        // A thread that cannot start leaves its share to the others.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
        let helpers: Vec<_> = (1..threads).filter_map(spawn).collect();
        work()?;
        helpers
            .into_iter()
            .try_for_each(|helper| helper.join().expect("packing does not panic"))
    })?;
    Ok(describe(linears, &Arc::new(memory)))
}

fn strip_bytes(weight: &Matrix) -> usize {
    LINE * weight
        .format()
        .bytes(weight.columns().next_multiple_of(LINE))
}

/// The room for a matrix, after which the next is aligned.
fn room(weight: &Matrix) -> usize {
    (weight.rows().div_ceil(LINE) * strip_bytes(weight)).next_multiple_of(CACHE_LINE)
}

/// Zeroed memory. Only huge pages that lie wholly inside it are used, so it is rounded up to whole
/// ones where that adds at most an eighth.
fn map(bytes: usize) -> Result<MmapMut> {
    const HUGE_PAGE: usize = 2 << 20;
    let rounded = bytes.next_multiple_of(HUGE_PAGE);
    let bytes = if rounded - bytes <= bytes / 8 {
        rounded
    } else {
        bytes
    };
    let memory = MmapMut::map_anon(bytes).map_err(|cause| Error::OutOfMemory {
        device: "the CPU".into(),
        problem: format!("{bytes} more bytes of weights do not fit ({cause}); use more ranks"),
    })?;
    // Small pages work too, only more slowly.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}

fn fill(weight: &Matrix, memory: &mut [u8]) -> Result<()> {
    let (bytes, row_bytes) = (weight.read()?, weight.format().bytes(weight.columns()));
    let (interleave, _) = codec(weight.format());
    for (rows, strip) in bytes
        .chunks(LINE * row_bytes)
        .zip(memory.chunks_mut(strip_bytes(weight)))
    {
        interleave(rows, row_bytes, strip);
    }
    Ok(())
}

fn describe<'a>(linears: impl Iterator<Item = &'a Linear>, memory: &Arc<MmapMut>) -> Vec<Packed> {
    let mut end = 0;
    let packed = |Linear { weight, bias }: &Linear| {
        let (format, start) = (weight.format(), end);
        end += room(weight);
        Packed {
            memory: memory.clone(),
            start,
            strip_bytes: strip_bytes(weight),
            block_bytes: LINE * format.bytes(format.block_values()),
            shape: weight.shape(),
            kernel: codec(format).1,
            bias: bias
                .iter()
                .flat_map(|bias| bias.chunks(LINE))
                .map(Line::padded)
                .collect(),
        }
    };
    linears.map(packed).collect()
}

pub(super) fn interleave_floats<F: Float>(rows: &[u8], row_bytes: usize, strip: &mut [u8]) {
    let line_bytes = size_of::<F::Column>();
    let mut square = [[F::Value::zeroed(); LINE]; LINE];
    let mut spare = square;
    for (index, block) in strip.chunks_exact_mut(LINE * line_bytes).enumerate() {
        square.as_flattened_mut().fill(F::Value::zeroed());
        for (row, bytes) in rows.chunks_exact(row_bytes).enumerate() {
            let line = bytemuck::cast_slice_mut(&mut square[F::slot(row)]);
            match &bytes[index * line_bytes..] {
                more if more.len() >= line_bytes => line.copy_from_slice(&more[..line_bytes]),
                last => line[..last.len()].copy_from_slice(last),
            }
        }
        // Five riffles transpose a square of 32, and compilers vectorise them.
        let (square, spare) = (square.as_flattened_mut(), spare.as_flattened_mut());
        for _ in 0..2 {
            riffle(square, spare);
            riffle(spare, square);
        }
        riffle(square, bytemuck::cast_slice_mut(block));
    }
}

/// Alternates the values of the two halves of `from`.
#[inline(never)]
fn riffle<T: Copy>(from: &[T], to: &mut [T]) {
    let (first, second) = from.split_at(from.len() / 2);
    for (pair, (&first, &second)) in to
        .as_chunks_mut()
        .0
        .iter_mut()
        .zip(first.iter().zip(second))
    {
        *pair = [first, second];
    }
}

pub(super) fn interleave_blocks<Q: Quantized>(rows: &[u8], row_bytes: usize, strip: &mut [u8]) {
    let size = Q::BYTES / LINE;
    let (odd, odd_size) = (Q::ODD_BYTES, Q::ODD_BYTES.len());
    let words = if odd.start == 0 {
        odd.end..size
    } else {
        0..odd.start
    };
    for (index, all_rows) in strip.chunks_exact_mut(LINE * size).enumerate() {
        let (all_odd, all_words) = all_rows.split_at_mut(LINE * odd_size);
        let all_words = bytemuck::cast_slice_mut::<u8, Column>(all_words);
        for (row, bytes) in rows.chunks_exact(row_bytes).take(LINE).enumerate() {
            let block = &bytes[index * size..][..size];
            let (halves, singles) = block[odd.clone()].split_at(2 * Q::ODD_HALVES);
            for (field, half) in halves.as_chunks::<2>().0.iter().enumerate() {
                all_odd[2 * (field * LINE + row)..][..2].copy_from_slice(half);
            }
            for (field, &byte) in (halves.len()..).zip(singles) {
                all_odd[field * LINE + row] = byte;
            }
            for (word, column) in block[words.clone()]
                .as_chunks()
                .0
                .iter()
                .zip(&mut *all_words)
            {
                column[row] = u32::from_le_bytes(*word);
            }
        }
        Q::arrange(all_words);
    }
}

/// Moves each bit of `N` words of every row to the place that `destination` gives.
#[inline(always)]
pub(super) fn move_bits<const N: usize>(
    words: &mut [Column; N],
    destination: impl Fn(usize) -> usize,
) {
    let stored = std::mem::replace(words, [[0; LINE]; N]);
    for bit in 0..32 * N {
        let place = destination(bit);
        for (to, from) in words[place / 32].iter_mut().zip(&stored[bit / 32]) {
            *to |= (from >> (bit % 32) & 1) << (place % 32);
        }
    }
}

/// Packs `count` equal matrices that lie one below another.
pub(in crate::cpu) fn pack_each(linear: &Linear, count: usize) -> Result<Vec<Packed>> {
    let rows = linear.weight.rows() / count;
    let part = |index| linear.slice_rows(index * rows..(index + 1) * rows);
    pack(Vec::from_iter((0..count).map(part)).iter(), 1)
}
