//! Getting a filter's memory, so that dropping the filter gives it back.

use crate::SizeError;

const MIB: u64 = 1 << 20;
/// An allocator that overcommits says yes to any size, so absurd ones are refused here.
const MAX_BYTES: u64 = 64 << 30;
const HAS_GLIBC: bool = cfg!(all(target_os = "linux", target_env = "gnu"));

/// An empty vector with room for `len` items, or an error where `vec!` would abort.
pub(crate) fn reserve<T>(len: u64) -> Result<Vec<T>, SizeError> {
    let bytes = len.saturating_mul(size_of::<T>() as u64);
    // glibc keeps freed allocations below 32 MiB for reuse, up to one filter for each thread that
    // ever made one. Room that is never written takes only address space.
    let room = if HAS_GLIBC && bytes >= MIB { bytes.max(32 * MIB) } else { bytes };
    let mut items = Vec::new();
    match usize::try_from(room / size_of::<T>() as u64) {
        Ok(len) if bytes <= MAX_BYTES && items.try_reserve_exact(len).is_ok() => Ok(items),
        _ => Err(SizeError::Memory(bytes)),
    }
}

/// Alone in its test binary, since other tests' memory would count too.
#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests {
    use std::{fs, hint::black_box};

    use crate::{BloomFilter, Sizing};

    fn resident_bytes() -> u64 {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() * 1024
    }

    #[test]
    fn dropped_filters_leave_no_memory_behind() {
        let sizing = Sizing::new(10_000_000, 0.001).unwrap();
        let before = resident_bytes();
        for _ in 0..3 {
            drop(black_box(BloomFilter::new(sizing).unwrap()));
        }
        assert!(resident_bytes() < before + sizing.bytes() / 2);
    }
}
