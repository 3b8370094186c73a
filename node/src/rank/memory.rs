//! This machine's free memory.

use sysinfo::System;

/// Free RAM, within the process's cgroup, less a tenth for activations and everything else.
/// Unbounded on a system that does not say.
pub(crate) fn free_memory() -> u64 {
    let Ok(mut system) = System::new() else {
        return u64::MAX;
    };
    system.refresh_memory();
    let own = sysinfo::get_current_pid().ok().and_then(|pid| {
        system.refresh_processes(sysinfo::ProcessesToUpdate::Some(&[pid]), false);
        system.process(pid)?.cgroup_limits()
    });
    // A cgroup's own "free" counts the file cache as used, though that gives way.
    let allowed = own.map_or(u64::MAX, |limits| {
        limits.total_memory.saturating_sub(limits.rss)
    });
    system.available_memory().min(allowed) / 10 * 9
}

/// Hands freed memory back to the system, which glibc does not do for blocks under 32 MiB.
#[allow(unsafe_code)]
pub(crate) fn return_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes no pointer, and touches only memory that has been freed.
    unsafe {
        libc::malloc_trim(0);
    }
}
