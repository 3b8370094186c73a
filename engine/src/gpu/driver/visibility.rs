//! Which of a machine's cards this process may use, and which it should.
//!
//! Job schedulers hand out cards through `CUDA_VISIBLE_DEVICES`, which Vulkan ignores.

/// How launchers number the processes of one machine.
const LOCAL_RANKS: [&str; 3] = ["SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK", "LOCAL_RANK"];

pub(super) const NVIDIA: u32 = 0x10de;

/// What tells one card from another.
pub(super) struct Card {
    pub vendor: u32,
    pub pci_address: String,
    pub uuid: Option<[u8; 16]>,
}

/// The indices of the `cards` that `listed`, a value of `CUDA_VISIBLE_DEVICES`, leaves visible:
/// NVIDIA's in the order listed, then all others.
///
/// As in CUDA, the list ends at the first entry that names no card. Numbers count the cards by
/// their PCI address, as `nvidia-smi` and Slurm do.
pub(super) fn visible(cards: &[Card], listed: &str) -> Vec<usize> {
    let (mut nvidia, others): (Vec<_>, Vec<_>) =
        (0..cards.len()).partition(|&index| cards[index].vendor == NVIDIA);
    nvidia.sort_by_key(|&index| &cards[index].pci_address);
    let find = |entry: &str| match entry.strip_prefix("GPU-") {
        Some(start) => nvidia
            .iter()
            .copied()
            .find(|&index| cards[index].has_uuid(start)),
        None => nvidia.get(entry.parse::<usize>().ok()?).copied(),
    };
    let mut visible = Vec::new();
    for index in listed.split(',').map(str::trim).map_while(find) {
        if !visible.contains(&index) {
            visible.push(index);
        }
    }
    visible.extend(others);
    visible
}

/// Which of `cards` equally good cards a process takes, so that those of one machine spread out.
pub(super) fn own_card(cards: usize, variable: impl Fn(&str) -> Option<String>) -> usize {
    let mut ranks = LOCAL_RANKS
        .iter()
        .filter_map(|name| variable(name)?.parse::<usize>().ok());
    ranks.next().unwrap_or(0) % cards.max(1)
}

impl Card {
    /// Whether its UUID begins with `start`, which is written as `nvidia-smi -L` does.
    fn has_uuid(&self, start: &str) -> bool {
        let digits: String = self
            .uuid
            .iter()
            .flatten()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        !start.is_empty() && digits.starts_with(&start.replace('-', "").to_lowercase())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_nvidia_cards_are_visible() {
        let card = |vendor, bus: u8| Card {
            vendor,
            pci_address: format!("0000:{bus:02x}:00.0"),
            uuid: Some([bus; 16]),
        };
        let cards = [
            card(NVIDIA, 0xc1),
            card(0x8086, 0),
            card(NVIDIA, 0x17),
            card(NVIDIA, 0x65),
        ];
        for (listed, expected) in [
            ("0", &[2, 1][..]),
            ("2, 1", &[0, 3, 1]),
            ("1,1", &[3, 1]),
            ("0,7,1", &[2, 1]),
            ("GPU-65656565-6565,GPU-C1", &[3, 0, 1]),
            ("", &[1]),
            ("-1", &[1]),
            ("NoDevFiles", &[1]),
        ] {
            assert_eq!(visible(&cards, listed), expected, "{listed:?}");
        }
    }

    #[test]
    fn processes_of_one_machine_take_different_cards() {
        let taken = |cards, rank: usize| {
            own_card(cards, |name| {
                (name == "SLURM_LOCALID").then(|| rank.to_string())
            })
        };
        assert_eq!([0, 1, 2, 3].map(|rank| taken(3, rank)), [0, 1, 2, 0]);
        assert_eq!([taken(1, 5), taken(0, 5), own_card(4, |_| None)], [0; 3]);
    }
}
