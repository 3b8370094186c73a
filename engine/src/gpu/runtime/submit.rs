//! Turning commands into submissions.
//!
//! wgpu takes about as long to encode a token's dispatch as the GPU takes to run it, and what it
//! encodes runs only once. But one token's commands are the next one's too. So when a batch comes
//! again, helper threads encode a spare copy of it while the GPU works, ready for the next time.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, mpsc},
    thread,
};

use super::commands::{Command, encode};
use crate::{gpu::driver::unless_exiting, sync::lock};

/// More batches than a few kinds of step have.
const MAX_SPARES: usize = 256;

type Batch = Arc<[Command]>;

/// The batches that have run lately, some with an encoded copy.
#[derive(Default)]
pub(super) struct Spares(Mutex<HashMap<Batch, Option<wgpu::CommandBuffer>>>);

impl Spares {
    /// Lets go of the buffers that the batches use.
    pub(super) fn forget(&self) {
        lock(&self.0).clear();
    }
}

pub(super) struct Submitter {
    device: wgpu::Device,
    queue: wgpu::Queue,
    spares: Arc<Spares>,
    /// The batches that need a new copy.
    wanted: Vec<Batch>,
    helpers: Vec<(mpsc::Sender<Vec<Batch>>, thread::JoinHandle<()>)>,
}

impl Submitter {
    pub(super) fn new(
        device: &wgpu::Device,
        queue: &wgpu::Queue,
        spares: &Arc<Spares>,
        helpers: usize,
    ) -> Self {
        let start = |_| {
            let (device, spares) = (device.clone(), spares.clone());
            let (orders, inbox) = mpsc::channel::<Vec<Batch>>();
            let serve = move || {
                for batch in inbox.into_iter().flatten() {
                    let (device, spares) = (&device, &spares);
                    unless_exiting(move || {
                        let spare = encode(device, &batch, None).finish();
                        if let Some(place) = lock(&spares.0).get_mut(&batch) {
                            *place = Some(spare);
                        }
                    });
                }
            };
            Some((
                orders,
                thread::Builder::new()
                    .name("partita-gpu".into())
                    .spawn(serve)
                    .ok()?,
            ))
        };
        let helpers = (0..helpers).filter_map(start).collect();
        Self {
            device: device.clone(),
            queue: queue.clone(),
            spares: spares.clone(),
            wanted: Vec::new(),
            helpers,
        }
    }

    /// Submits `commands`. They may be kept if they are many enough to be `worth` a helper's time.
    pub(super) fn submit(&mut self, commands: Vec<Command>, worth: bool) {
        let batch: Batch = commands.into();
        let spare = (worth && !self.helpers.is_empty())
            .then(|| self.take_spare(&batch))
            .flatten();
        self.queue
            .submit([spare.unwrap_or_else(|| encode(&self.device, &batch, None).finish())]);
    }

    fn take_spare(&mut self, batch: &Batch) -> Option<wgpu::CommandBuffer> {
        let mut spares = lock(&self.spares.0);
        if spares.len() > MAX_SPARES {
            spares.clear();
        }
        let known = spares.insert(batch.clone(), None)?;
        self.wanted.push(batch.clone());
        known
    }

    /// Has copies made of the batches that came again, now that the GPU has its work.
    pub(super) fn restock(&mut self) {
        let mut orders = vec![Vec::new(); self.helpers.len().min(self.wanted.len())];
        for (batch, helper) in self.wanted.drain(..).zip((0..orders.len()).cycle()) {
            orders[helper].push(batch);
        }
        self.helpers
            .iter()
            .zip(orders)
            .for_each(|((helper, _), order)| _ = helper.send(order));
    }
}

impl Drop for Submitter {
    fn drop(&mut self) {
        // A driver may crash if its device is closed on another thread while the process exits.
        for (orders, thread) in self.helpers.drain(..) {
            drop(orders);
            _ = thread.join();
        }
    }
}
