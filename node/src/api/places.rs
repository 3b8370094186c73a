//! The bound on requests that are running or waiting.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{Error, Result, runtime::lock};

pub(super) struct Places {
    free: Arc<Semaphore>,
    /// The place of each group, for as long as one of its requests holds it.
    groups: Mutex<HashMap<u64, Weak<OwnedSemaphorePermit>>>,
}

impl Places {
    pub(super) fn new(places: usize) -> Self {
        Self {
            free: Arc::new(Semaphore::new(places.min(Semaphore::MAX_PERMITS))),
            groups: Mutex::default(),
        }
    }

    /// The place that `group` already has, or else a free one.
    pub(super) fn take(&self, group: Option<u64>) -> Result<Arc<OwnedSemaphorePermit>> {
        let mut groups = lock(&self.groups);
        if let Some(place) = group.and_then(|group| groups.get(&group)?.upgrade()) {
            return Ok(place);
        }
        let place = self.free.clone().try_acquire_owned();
        let place = Arc::new(place.map_err(|_| Error::Busy)?);
        groups.retain(|_, place| place.strong_count() > 0);
        groups.extend(group.map(|group| (group, Arc::downgrade(&place))));
        Ok(place)
    }
}
