//! Shares the process's file descriptors out, so that clients can't take them all.

const MAX_HTTP: usize = 4096;
const MAX_RESP: usize = 1024;
const MAX_ADMIN: usize = 64;
/// Each listener holds this many connections that it has refused, until they have heard why.
pub(super) const MAX_REFUSED: usize = 32;
/// For the database, snapshots and the runtime.
const OWN_FILES: usize = 64;
const RESERVED: usize = OWN_FILES + MAX_ADMIN + 3 * MAX_REFUSED;
const FEWEST: usize = 8;

/// How many connections each listener takes.
pub(super) struct ConnectionLimits {
    pub http: usize,
    pub resp: usize,
    pub admin: usize,
}

impl ConnectionLimits {
    /// Raises the limit on open files as far as it takes, if the system allows that.
    pub(super) fn new(has_resp: bool) -> Self {
        let resp = if has_resp { MAX_RESP } else { 0 };
        let wanted = RESERVED + MAX_HTTP + resp;
        let files =
            rlimit::increase_nofile_limit(wanted as u64).map_or(wanted, |files| files as usize);
        let share = |most: usize| {
            (most * files.min(wanted).saturating_sub(RESERVED) / (MAX_HTTP + resp)).max(FEWEST)
        };
        let limits = Self { http: share(MAX_HTTP), resp: share(resp), admin: MAX_ADMIN };
        if files < wanted {
            tracing::warn!(
                "the process may open {files} files, so the proxy gets at most {} connections. \
                 Fix: raise `ulimit -n` to {wanted}",
                limits.http,
            );
        }
        limits
    }
}
