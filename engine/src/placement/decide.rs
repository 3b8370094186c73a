//! The one function that says where an operation runs.

use super::{
    DecisionReason::{self, *},
    OpComplexity, Processor, Profile,
    costs::FamilyDemand,
};
use crate::device::DataflowPolicy::{self, *};

/// Below this many rows, the CPU has read the weights by the time that they could be sent.
pub(super) const SMALL_BATCH: usize = 16;

pub(super) struct Operation<'a> {
    pub rows: usize,
    pub complexity: OpComplexity,
    /// The values that go in.
    pub elements: usize,
    /// Where the neighbour runs that it cannot be parted from.
    pub fused_with: Option<Processor>,
    /// What it would ask of the CPU, and of the GPU with the transfers.
    pub on_cpu: &'a [FamilyDemand],
    pub on_gpu: &'a [FamilyDemand],
}

/// Where an operation's weights lie or, if it has none, its inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Location {
    Host,
    Gpu,
}

#[derive(Clone, Copy)]
pub(super) struct Profiles<'a> {
    pub cpu: &'a Profile,
    /// `None` if there is no GPU, or it is switched off for this operation.
    pub gpu: Option<&'a Profile>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Decision {
    pub processor: Processor,
    pub dataflow: DataflowPolicy,
    pub reason: DecisionReason,
}

pub(super) fn decide(operation: &Operation, location: Location, profiles: Profiles) -> Decision {
    let &Operation {
        rows,
        complexity,
        elements,
        fused_with,
        on_cpu,
        on_gpu,
    } = operation;
    let (processor, reason) = match (profiles.gpu, location, fused_with) {
        (None, ..) => (Processor::Cpu, Disabled),
        (_, Location::Gpu, _) => (Processor::Gpu, Residency),
        (.., Some(neighbour)) => (neighbour, FusionOverride),
        _ if rows < SMALL_BATCH => (Processor::Cpu, SmallBatchGuard),
        (Some(gpu), ..) => match gpu
            .predict_optimistically(on_gpu, rows)
            .zip(profiles.cpu.predict_optimistically(on_cpu, rows))
        {
            Some((gpu, cpu)) => (Processor::gpu_if(gpu < cpu), ProfileModel),
            None => (
                Processor::gpu_if(elements >= complexity.threshold()),
                Threshold,
            ),
        },
    };
    let dataflow = match (processor, location) {
        (Processor::Cpu, _) => DataflowPolicy::on_cpu(rows),
        (Processor::Gpu, Location::Gpu) => WeightStationary,
        (Processor::Gpu, Location::Host) => OutputStationary,
    };
    Decision {
        processor,
        dataflow,
        reason,
    }
}

#[cfg(test)]
mod tests {
    use Location::{Gpu as OnGpu, Host};
    use OpComplexity::*;
    use Processor::*;

    use super::*;
    use crate::{
        cost::Cost,
        placement::{Measurement, ProviderOperationFamily::Upload},
    };

    #[test]
    fn reasons_are_asked_in_order() {
        let profile = |fixed| {
            let (mut profile, cost) = (
                Profile::default(),
                Cost {
                    fixed,
                    ..Cost::default()
                },
            );
            profile.insert(Measurement {
                family: Upload,
                format: None,
                cost,
            });
            profile
        };
        let (none, fast, even, slow) = (
            &Profile::default(),
            &profile(1.0),
            &profile(2.0),
            &profile(3.0),
        );
        #[rustfmt::skip]
        let table = [
            // GPU      where  fused      rows complexity elements
            (None,       OnGpu, Some(Gpu), 99, High,   1 << 30,     Cpu, WeightStationary, Disabled),
            (None,       Host,  None,      1,  High,   1 << 30,     Cpu, OutputStationary, Disabled),
            (Some(slow), OnGpu, Some(Cpu), 1,  Low,    1,           Gpu, WeightStationary, Residency),
            (Some(slow), Host,  Some(Gpu), 1,  Low,    1,           Gpu, OutputStationary, FusionOverride),
            (Some(fast), Host,  Some(Cpu), 99, High,   1 << 30,     Cpu, WeightStationary, FusionOverride),
            (Some(fast), Host,  None,      1,  High,   1 << 30,     Cpu, OutputStationary, SmallBatchGuard),
            (Some(none), Host,  None,      15, High,   1 << 30,     Cpu, WeightStationary, SmallBatchGuard),
            (Some(fast), Host,  None,      16, Low,    1,           Gpu, OutputStationary, ProfileModel),
            (Some(even), Host,  None,      16, High,   1 << 30,     Cpu, WeightStationary, ProfileModel),
            (Some(slow), Host,  None,      16, High,   1 << 30,     Cpu, WeightStationary, ProfileModel),
            (Some(none), Host,  None,      16, High,   9_999,       Cpu, WeightStationary, Threshold),
            (Some(none), Host,  None,      16, High,   10_000,      Gpu, OutputStationary, Threshold),
            (Some(none), Host,  None,      16, Medium, 99_999,      Cpu, WeightStationary, Threshold),
            (Some(none), Host,  None,      16, Medium, 100_000,     Gpu, OutputStationary, Threshold),
            (Some(none), Host,  None,      16, Low,    10_000_000,  Cpu, WeightStationary, Threshold),
            (Some(none), Host,  None,      16, Low,    100_000_000, Gpu, OutputStationary, Threshold),
        ];
        for (index, case) in table.into_iter().enumerate() {
            let (
                gpu,
                location,
                fused_with,
                rows,
                complexity,
                elements,
                processor,
                dataflow,
                reason,
            ) = case;
            let demands = &[FamilyDemand::on_rows(Upload, 0)];
            let operation = Operation {
                rows,
                complexity,
                elements,
                fused_with,
                on_cpu: demands,
                on_gpu: demands,
            };
            let decision = decide(&operation, location, Profiles { cpu: even, gpu });
            assert_eq!(
                decision,
                Decision {
                    processor,
                    dataflow,
                    reason
                },
                "row {index}"
            );
        }
    }
}
