//! Machines that exist only on paper, so that `plan` can say what they would be worth.

use std::time::Duration;

use partita_engine::{Cost, Speeds};

use crate::{planner::Speed, protocol::LinkSpeed};

/// A machine that one does not own yet. Its memory is that of its [`RankSpec`](crate::RankSpec).
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Description {
    /// How fast it reads its memory.
    pub bytes_per_second: f64,
    /// How fast it multiplies and adds.
    pub operations_per_second: f64,
    /// The bandwidth of its link.
    pub link_bytes_per_second: f64,
    /// The round trip of its link.
    pub round_trip: Duration,
}

impl Description {
    /// A machine with these speeds, and the round trip of wired Ethernet.
    pub fn new(
        bytes_per_second: f64,
        operations_per_second: f64,
        link_bytes_per_second: f64,
    ) -> Self {
        Self {
            bytes_per_second,
            operations_per_second,
            link_bytes_per_second,
            round_trip: Duration::from_micros(200),
        }
    }

    pub(super) fn is_sound(&self) -> bool {
        let speeds = [
            self.bytes_per_second,
            self.operations_per_second,
            self.link_bytes_per_second,
        ];
        speeds.iter().all(|speed| (1e3..1e20).contains(speed))
    }

    pub(super) fn speed(&self) -> Speed {
        let in_ram = Cost {
            fixed: 0.0,
            per_byte: self.bytes_per_second.recip(),
            per_operation: self.operations_per_second.recip(),
        };
        let link = LinkSpeed {
            round_trip: self.round_trip,
            bytes_per_second: self.link_bytes_per_second,
        };
        Speed {
            devices: Speeds {
                in_ram,
                on_gpu: None,
            },
            link: Some(link),
        }
    }
}
