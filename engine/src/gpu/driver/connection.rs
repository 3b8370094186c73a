//! A device of the driver's, which the ranks of one process share.
//!
//! A GPU runs one such device at a time, and changing between them takes longer than a layer does.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::{adapter::Abilities, exit};
use crate::{
    error::{Error, Result},
    sync::lock,
};

pub(in crate::gpu) struct Connection {
    pub abilities: Abilities,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    /// The first thing that went wrong. Nothing works after it.
    pub failure: Arc<OnceLock<Failure>>,
}

pub(in crate::gpu) enum Failure {
    OutOfMemory,
    Other(String),
}

impl Failure {
    pub(in crate::gpu) fn lost(cause: &str) -> Self {
        Self::Other(format!(
            "the device was lost ({cause}); its driver may have reset it, so start again"
        ))
    }
}

impl Connection {
    /// The one that this process has to `adapter`, or a new one if that has failed or is closed.
    pub(in crate::gpu) fn shared(adapter: &'static wgpu::Adapter) -> Result<Arc<Self>> {
        static OPEN: Mutex<Vec<(&wgpu::Adapter, Weak<Connection>)>> = Mutex::new(Vec::new());

        exit::alone(|| {
            let mut open = lock(&OPEN);
            open.retain(|(_, it)| it.upgrade().is_some_and(|it| it.failure.get().is_none()));
            let known = open.iter().find(|(other, _)| *other == adapter);
            if let Some(connection) = known.and_then(|(_, it)| it.upgrade()) {
                return Ok(connection);
            }
            let connection = Self::new(adapter, Abilities::of(adapter))?;
            open.push((adapter, Arc::downgrade(&connection)));
            Ok(connection)
        })
    }

    pub(in crate::gpu) fn new(adapter: &wgpu::Adapter, abilities: Abilities) -> Result<Arc<Self>> {
        let (device, queue) = exit::alone(|| abilities.request(adapter)).map_err(|cause| {
            let problem = format!("cannot be opened: {cause}");
            Error::Device {
                device: adapter.get_info().name,
                problem,
            }
        })?;
        exit::watch();
        let failure = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (failure.clone(), failure.clone());
        device.on_uncaptured_error(Arc::new(move |error| {
            on_error.get_or_init(|| match error {
                wgpu::Error::OutOfMemory { .. } => Failure::OutOfMemory,
                error => Failure::Other(format!("the driver refused some work: {error}")),
            });
        }));
        device.set_device_lost_callback(move |_, message| {
            on_loss.get_or_init(|| Failure::lost(&message));
        });
        Ok(Arc::new(Self {
            abilities,
            device,
            queue,
            failure,
        }))
    }
}
