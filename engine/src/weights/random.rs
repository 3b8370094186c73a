//! Random matrices, pieced together from a small pool of blocks so that they cost one copy.

use std::{
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
};

use bytes::Bytes;

use super::{Format, Matrix, Source, codecs::put_half, e4m3, matrix::row_bytes};
use crate::error::{Error, Result};

/// Small enough to stay in the cache.
const POOL_VALUES: usize = 1 << 18;
/// Each run of this many columns starts at its own place in the pool.
const RUN_VALUES: usize = 512;
/// More than one model needs.
const KEPT_POOLS: usize = 32;
const E4M3_ONE: u8 = 0x38;

impl Matrix {
    /// A matrix of random blocks whose values are centred on zero with about this `deviation`.
    /// Nothing is stored: every part of it follows from `seed`.
    #[doc(hidden)]
    pub fn random(
        format: Format,
        rows: usize,
        columns: usize,
        seed: u64,
        deviation: f32,
    ) -> Result<Self> {
        if row_bytes(format, columns)?.checked_mul(rows).is_none() || !deviation.is_finite() {
            return Err(Error::Input(format!(
                "there is no random matrix of {rows} x {columns} with deviation {deviation}"
            )));
        }
        let source = Random {
            format,
            seed: mix(seed),
            pool: shared_pool(format, deviation)?,
        };
        Ok(Self::from_source(format, rows, columns, source))
    }
}

struct Random {
    format: Format,
    seed: u64,
    pool: Arc<[u8]>,
}

impl Source for Random {
    fn read(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Bytes> {
        let format = self.format;
        let block = format.bytes(format.block_values());
        let run = format.bytes(RUN_VALUES);
        let kept = format.bytes(columns.start)..format.bytes(columns.end);
        let runs = kept.start / run..kept.end.div_ceil(run);
        let places = ((self.pool.len() - run) / block) as u64;
        let mut bytes = Vec::with_capacity(rows.len() * kept.len());
        for row in rows {
            let row_seed = mix(self.seed.wrapping_add(row as u64));
            for index in runs.clone() {
                let place = ((mix(row_seed ^ index as u64) >> 32) * places) >> 32;
                let part = kept.start.saturating_sub(index * run)..run.min(kept.end - index * run);
                bytes.extend_from_slice(&self.pool[place as usize * block..][part]);
            }
        }
        Ok(bytes.into())
    }
}

/// SplitMix64: consecutive inputs give independent outputs.
fn mix(x: u64) -> u64 {
    let x = x.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

fn shared_pool(format: Format, deviation: f32) -> Result<Arc<[u8]>> {
    type Pools = Vec<((Format, f32), Arc<[u8]>)>;
    static POOLS: Mutex<Pools> = Mutex::new(Vec::new());
    let mut pools = POOLS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, pool)) = pools.iter().find(|(key, _)| *key == (format, deviation)) {
        return Ok(pool.clone());
    }
    let pool: Arc<[u8]> = pool(format, deviation)?.into();
    pools.truncate(KEPT_POOLS - 1);
    pools.insert(0, ((format, deviation), pool.clone()));
    Ok(pool)
}

fn pool(format: Format, deviation: f32) -> Result<Vec<u8>> {
    // The sum of four uniform numbers is close to normal.
    let normal = |i: usize| {
        let parts = bytemuck::cast::<u64, [i16; 4]>(mix(i as u64));
        parts.into_iter().map(f32::from).sum::<f32>() * (0.75_f32.sqrt() / 32768.0)
    };
    if format.is_float() {
        return format.encode(
            &(0..POOL_VALUES)
                .map(|i| deviation * normal(i))
                .collect::<Vec<_>>(),
        );
    }
    let words = format.bytes(POOL_VALUES) as u64 / 8;
    let mut bytes: Vec<u8> = (0..words).flat_map(|i| mix(!i).to_le_bytes()).collect();
    for (index, block) in bytes
        .chunks_mut(format.bytes(format.block_values()))
        .enumerate()
    {
        let factor = normal(index);
        rescale(
            format,
            block,
            deviation * (0.5 + 0.55 * factor.abs()).copysign(factor),
        );
    }
    Ok(bytes)
}

/// Sets the scale of a block of random bits so that its values have this deviation. A format with
/// an offset is centred by it, and the others by the sign of `deviation`.
fn rescale(format: Format, block: &mut [u8], deviation: f32) {
    let values = &mut [0.0; 256][..format.block_values()];
    let mut moments = |block: &[u8]| {
        format.decode(block, values);
        let (sum, squares) = values
            .iter()
            .fold((0.0, 0.0), |(a, b), x| (a + x, b + x * x));
        (sum, (squares / values.len() as f32).sqrt())
    };
    let (scale, offset) = match format {
        Format::FP8 | Format::NVFP4_SCALED => {
            let is_nan = |byte: &&mut u8| **byte & 127 == 127;
            block.iter_mut().filter(is_nan).for_each(|byte| *byte -= 1);
            block[..4].copy_from_slice(&1f32.to_le_bytes());
            // So that the values are never all zero.
            block[4] = E4M3_ONE;
            let factor = deviation / moments(block).1;
            return block[..4].copy_from_slice(&factor.to_le_bytes());
        }
        Format::NVFP4 => {
            let chance = f32::from(block[0]) / 256.0;
            block[..4].fill(E4M3_ONE);
            let code = round_to_e4m3(deviation / moments(block).1, chance);
            return block[..4].fill(code);
        }
        Format::IQ1_M => {
            put_spread_half(block, 1.0);
            let factor = deviation / moments(block).1;
            return put_spread_half(block, factor);
        }
        Format::MXFP4 => {
            block[0] = 128;
            block[0] = (128.0 + (deviation.abs() / moments(block).1).log2()).round() as u8;
            return;
        }
        Format::Q4_1 | Format::Q5_1 | Format::Q4_K | Format::Q5_K => (0, Some(2)),
        Format::Q2_K => (80, Some(82)),
        Format::Q3_K => (108, None),
        Format::Q6_K => (208, None),
        _ => (0, None),
    };
    let set = |block: &mut [u8], scale_value: f32, offset_value: f32| {
        put_half(block, scale, scale_value);
        offset.map(|offset| put_half(block, offset, offset_value));
    };
    let (mut centre, mut deviation) = (0.0, deviation);
    if offset.is_some() {
        set(block, 1.0, 0.0);
        let sum = moments(block).0;
        set(block, 0.0, 1.0);
        (centre, deviation) = (-sum / moments(block).0, deviation.abs());
    }
    set(block, 1.0, centre);
    let factor = deviation / moments(block).1;
    set(block, factor, factor * centre);
}

/// One of the two codes around `value`'s size, so that over all chances its square is kept.
fn round_to_e4m3(value: f32, chance: f32) -> u8 {
    let square = |code: u8| e4m3(code).powi(2);
    let is_enough =
        |&code: &u8| square(code) + chance * (square(code + 1) - square(code)) >= value * value;
    (0..126).find(is_enough).unwrap_or(126)
}

/// Sets the f16 of an IQ1_M block.
fn put_spread_half(block: &mut [u8], value: f32) {
    let bits = half::f16::from_f32(value).to_bits();
    for (nibble, byte) in block[49..].iter_mut().step_by(2).enumerate() {
        *byte = *byte & 15 | ((bits >> (4 * nibble)) as u8) << 4;
    }
}
