//! Reads of single entries. When many are under way, those that come together share one command,
//! which costs both this process and the store less than a command for each.

use std::{
    mem,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use tokio::{sync::oneshot, task::yield_now};

use super::{
    shards::Shards,
    store::{Shard, Stamp},
};
use crate::sync::{WaitLimit, lock};

/// Up to this many reads at once go straight to the store, since sharing would only delay them.
const DIRECT_READS: usize = 8;
const MAX_SHARING: usize = 64;
/// While a larger reply is on its way, the shard would seem not to answer.
const MAX_REPLY_BYTES: usize = 256 << 10;

/// The shard's stamp, and the entry at the same instant.
type Read = (Option<Stamp>, Option<Vec<u8>>);
type Queue = Vec<(String, oneshot::Sender<Read>)>;

pub(super) struct Reads {
    shards: Arc<Shards>,
    direct: WaitLimit,
    /// One for each shard.
    queues: Box<[Mutex<Queue>]>,
    /// The size of the largest entry of late.
    largest: AtomicUsize,
}

/// The duty to send a shard's queue. If its task is dropped first, as when its runtime ends, the
/// reads in the queue fail, and the next one starts a new task.
struct Sender(Option<(Arc<Reads>, Shard)>);

impl Reads {
    pub(super) fn new(shards: Arc<Shards>) -> Arc<Self> {
        let queues = shards.all().map(|_| Mutex::default()).collect();
        let direct = WaitLimit::new(DIRECT_READS);
        Arc::new(Self { shards, direct, queues, largest: AtomicUsize::new(0) })
    }

    /// `None` if the store failed. The command is sent after this call, so its stamp is no older
    /// than that of a read of one's own.
    pub(super) async fn read(self: &Arc<Self>, shard: Shard, key: &str) -> Option<Read> {
        if let Some(_turn) = self.direct.enter() {
            // Boxed, so that the future of a read that shares a command stays small.
            let read = Box::pin(self.shards.read(shard, self.shards.store.read(shard, key))).await;
            return read.inspect(|(_, entry)| self.note_sizes([entry]));
        }
        let (reply, read) = oneshot::channel();
        let is_first = {
            let mut queue = lock(&self.queues[shard.0]);
            queue.push((key.to_owned(), reply));
            queue.len() == 1
        };
        if is_first {
            tokio::spawn(Sender(Some((self.clone(), shard))).run());
        }
        read.await.ok()
    }

    async fn send(self: Arc<Self>, shard: Shard, reads: Queue) {
        let keys: Vec<_> = reads.iter().map(|(key, _)| key.as_str()).collect();
        let read = self.shards.read(shard, self.shards.store.read_many(shard, &keys)).await;
        let Some((stamp, entries)) = read else { return };
        self.note_sizes(&entries);
        for ((_, reply), entry) in reads.into_iter().zip(entries) {
            reply.send((stamp, entry)).ok();
        }
    }

    fn note_sizes<'a>(&self, entries: impl IntoIterator<Item = &'a Option<Vec<u8>>>) {
        let faded = self.largest.load(Relaxed) / 16 * 15;
        self.largest
            .store(entries.into_iter().flatten().map(Vec::len).fold(faded, usize::max), Relaxed);
    }
}

impl Sender {
    async fn run(mut self) {
        // The requests that are ready to run join the queue first.
        yield_now().await;
        let Some((reads, shard, mut queue)) = self.take_queue() else { return };
        let most = (MAX_REPLY_BYTES / reads.largest.load(Relaxed).max(1)).clamp(1, MAX_SHARING);
        while queue.len() > most {
            tokio::spawn(reads.clone().send(shard, queue.split_off(queue.len() - most)));
        }
        reads.send(shard, queue).await;
    }

    fn take_queue(&mut self) -> Option<(Arc<Reads>, Shard, Queue)> {
        let (reads, shard) = self.0.take()?;
        let queue = mem::take(&mut *lock(&reads.queues[shard.0]));
        Some((reads, shard, queue))
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.take_queue();
    }
}
